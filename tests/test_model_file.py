"""Model files and cached graphs are input like any other: damaged or hostile ones get a clear error."""

import io
import json
import os
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import ModelError, SegmentationError, Segmenter
from runtime.backends.cache import CacheEntry
from runtime.model.file import Model
from tests.models import edited, model_bytes, tiny_model
from tests.phantoms import phantom

SCAN = phantom((5, 16, 16))


def mask_from(data):
    return Segmenter(Model.from_bytes(data), device="cpu", backend="openvino").segment(SCAN).mask


def flipped(data, seed, count):
    random, content = np.random.default_rng(seed), np.frombuffer(data, np.uint8).copy()
    content[random.integers(len(content), size=count)] ^= np.uint8(1 << random.integers(8))
    return content.tobytes()


@given(st.integers(0, 2**31), st.booleans())
def test_a_damaged_file_is_refused_or_gives_the_same_mask(seed, cut_short):
    data = model_bytes()
    damaged = data[: seed % len(data)] if cut_short else flipped(data, seed, 1)
    with suppress(ModelError):
        assert Model.from_bytes(damaged).members == tiny_model().members
        np.testing.assert_array_equal(mask_from(damaged), mask_from(data))


@given(st.integers(0, 2**31), st.sampled_from(["fp32.onnx", "assembly.json", "weights.bin"]))
def test_changed_content_with_matching_checksums_gives_a_mask_or_an_error(seed, member):
    with suppress(SegmentationError):
        assert mask_from(edited(model_bytes(), {member: flipped(tiny_model().members[member], seed, 2)})).shape == (
            5,
            16,
            16,
        )


@given(st.data(), st.sampled_from([None, -1, 0, 3, 1e300, float("nan"), "x", [], {}, True]))
def test_any_value_in_the_manifest_gives_a_mask_or_an_error(data, value):
    spec = node = json.loads(zipfile.ZipFile(io.BytesIO(model_bytes())).read("manifest.json"))["spec"]
    while node and isinstance(node, dict | list):
        parent, key = node, data.draw(st.sampled_from(list(node) if isinstance(node, dict) else range(len(node))))
        node = parent[key]
    parent[key] = value
    with suppress(SegmentationError):
        assert mask_from(edited(model_bytes(), spec=spec)).shape == (5, 16, 16)


def test_a_newer_format_says_so():
    with pytest.raises(ModelError, match="needs a newer slabseg"):
        Model.from_bytes(edited(model_bytes(), format=3))


def graph_with(change):
    graph = onnx.load_model_from_string(tiny_model().members["fp32.onnx"])
    change(graph)
    return edited(model_bytes(), {"fp32.onnx": graph.SerializeToString()})


def test_external_data_is_refused():
    def point_outside(model):
        model.graph.initializer[0].data_location = onnx.TensorProto.EXTERNAL
        model.graph.initializer[0].external_data.add(key="location", value="secret.bin")

    with pytest.raises(ModelError, match="outside the file"):
        mask_from(graph_with(point_outside))


@pytest.mark.parametrize(("field", "value"), [("op_type", "Loop"), ("domain", "ai.onnx.contrib")])
def test_foreign_operators_are_refused(field, value):
    with pytest.raises(ModelError, match="not allowed"):
        mask_from(graph_with(lambda model: setattr(model.graph.node[1], field, value)))


def test_a_graph_that_would_swell_is_refused():
    def doubling(model):
        graph, name = model.graph, "input"
        for number in range(12):
            graph.node.insert(1 + number, onnx.helper.make_node("Concat", [name] * 8, [name := f"x{number}"], axis=1))

    with pytest.raises(ModelError, match="larger than"):
        mask_from(graph_with(doubling))


def test_a_pickle_is_never_loaded():
    np.save(buffer := io.BytesIO(), np.array([print], object))
    with pytest.raises(ModelError, match="pickle"):
        Model.from_bytes(edited(model_bytes(), {"probe.npy": buffer.getvalue()})).reference()


def test_zip_paths_write_nothing(tmp_path, monkeypatch):
    (tmp_path / "inner").mkdir()
    monkeypatch.chdir(tmp_path / "inner")
    np.testing.assert_array_equal(mask_from(edited(model_bytes(), {"../escaped": b"x"})), mask_from(model_bytes()))
    assert list(tmp_path.rglob("*")) == [tmp_path / "inner"]


def test_a_file_past_the_size_limit_is_refused_from_its_headers(tmp_path):
    with (tmp_path / "huge.slabseg").open("wb") as file:
        file.truncate(2**40)
    with pytest.raises(ModelError, match="larger than a model may be"):
        Model.load(tmp_path / "huge.slabseg")
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr("manifest.json", "{}")
        archive.infolist()[0].file_size = 2**31
    with pytest.raises(ModelError, match="unpacks to over"):
        Model.from_bytes(buffer.getvalue())


def test_a_cache_entry_serves_only_its_own_key_and_whole_content():
    entry, other = CacheEntry("test", "H100"), CacheEntry("test", "A100")
    entry.write(b"engine")
    assert (entry.read(), other.read()) == (b"engine", None)
    other.write(b"")
    other.path.write_bytes(entry.path.read_bytes())
    entry.path.write_bytes(entry.path.read_bytes()[:-1])
    assert (entry.read(), other.read()) == (None, None)


@pytest.mark.skipif(os.name != "posix", reason="needs POSIX permissions")
def test_a_cache_entry_that_others_can_write_is_not_trusted():
    (entry := CacheEntry("test", "shared")).write(b"engine")
    entry.path.chmod(0o666)
    assert entry.read() is None


def test_a_damaged_compiled_graph_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("SLABSEG_CACHE", str(tmp_path))
    expected = mask_from(model_bytes())
    (cached,) = tmp_path.iterdir()
    size = cached.stat().st_size
    np.testing.assert_array_equal(mask_from(model_bytes()), expected)
    cached.write_bytes(cached.read_bytes()[: size // 2])
    np.testing.assert_array_equal(mask_from(model_bytes()), expected)
    assert cached.stat().st_size > 0.9 * size
