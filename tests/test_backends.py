"""Choosing among backends, `slabseg check`, and OpenVINO on other CPUs than this."""

import json
import os
import sys

import numpy as np
import pytest

from runtime import BackendError, Segmenter, backends
from runtime.backends import base, instructions, openvino
from runtime.backends.cache import CacheEntry
from runtime.backends.onnxruntime import _Session
from runtime.cli import _checking, main
from runtime.model.file import Model
from runtime.sample import SAMPLE
from tests.models import tiny_model
from tests.phantoms import phantom
from tests.processes import run_script

CAPS = (instructions.OPENVINO_CAP, instructions.ONEDNN_CAP)


def failing(*_):
    raise OSError("cannot load /home/Ann B Quill/plugin.so")


@pytest.fixture
def few_candidates(monkeypatch):
    """PyTorch is slow on the CPU, and a real GPU is not what these test."""
    monkeypatch.setattr(_checking, "FOR_OUR_MODELS", backends.FOR_OUR_MODELS[:-1])
    monkeypatch.setattr(backends, "has_nvidia_driver", lambda: False)


def test_a_broken_backend_is_a_warning_without_its_path_and_an_absent_one_is_none(few_candidates, monkeypatch):
    monkeypatch.setattr(openvino, "open_backend", failing)
    result = Segmenter(tiny_model()).segment(phantom())
    (warning,) = [warning for warning in result.warnings if warning.code == "backend_broken"]
    assert result.backend == "onnxruntime" and "cannot load" in warning and "Quill" not in warning
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    with pytest.raises(base.AbsentError, match=r"\[cpu\] extra"):
        Segmenter(tiny_model(), backend="onnxruntime")


def test_check_passes_and_names_the_machine(few_candidates, capsys):
    assert main(["check"]) == 0
    rows = [line.split()[:3] for line in capsys.readouterr().out.splitlines()]
    assert ["openvino", "cpu", "ok"] in rows and ["tensorrt", "cuda", "absent"] in rows
    assert {"CPU:", "GPU:", "Versions:"} <= {row[0] for row in rows if row}


def test_check_fails_for_a_wrong_mask_and_for_a_broken_backend(few_candidates, monkeypatch, capsys):
    compute, real_open = _Session.run, openvino.open_backend
    monkeypatch.setattr(_Session, "run", lambda *arguments: np.roll(compute(*arguments), 3, axis=-1))
    monkeypatch.setattr(openvino, "open_backend", lambda *a: real_open(*a) if a[-1] else failing())
    assert main(["check", "--json"]) == BackendError.exit_status
    report = json.loads(capsys.readouterr().out)
    failed = {row["backend"]: row["status"] for row in report["backends"] if row.get("remedy")}
    assert failed == {"openvino": "broken", "onnxruntime": "wrong"} and not report["ok"]


def test_an_unusable_blob_is_compiled_anew(monkeypatch, tmp_path):
    monkeypatch.setenv("SLABSEG_CACHE", str(tmp_path))
    write = CacheEntry.write
    with monkeypatch.context() as patch:
        patch.setattr(CacheEntry, "write", lambda entry, content: write(entry, b"from another machine" * 99))
        expected = Segmenter(tiny_model(), backend="openvino").segment(phantom()).mask
    np.testing.assert_array_equal(Segmenter(tiny_model(), backend="openvino").segment(phantom()).mask, expected)
    assert all(b"from another machine" not in path.read_bytes() for path in tmp_path.glob("*.openvino"))


@pytest.mark.skipif(not instructions.has_exact_int8(), reason="needs a CPU with AVX2")
@pytest.mark.parametrize("variable", CAPS)
def test_int8_with_avx2_alone_gives_the_fp32_mask(variable, tmp_path):
    """Either variable is enough. The cache already holds the blob for this CPU's full instructions."""
    Segmenter("brain", backend="openvino").close()
    script = """
import numpy, sys
result = Segmenter("brain", device="cpu").segment(SAMPLE)
numpy.save(sys.argv[1], result.mask)
print(result.backend, result.precision)
"""
    done = run_script(script, tmp_path / "mask.npy", **(dict.fromkeys(CAPS) | {variable: "AVX2"}))
    mask, exact = np.load(tmp_path / "mask.npy"), Segmenter("brain", precision="fp32").segment(SAMPLE).mask
    assert done.stdout.split() == ["openvino", "int8"]
    assert 2 * (mask & exact).sum() / (mask.sum() + exact.sum()) >= 0.995


@pytest.mark.parametrize(
    ("features", "cap", "largest"),
    [
        ("avx2", "", 64),
        ("avx2 avxvnni", "", 127),
        ("avx2 avx512vnni avxvnni", "avx2", 64),
        ("avx2 avx512vnni avxvnni", "AVX512_CORE", 64),
        ("avx2 avx512vnni", "AVX2_VNNI", 64),
        ("avx2 avx512vnni", "ALL", 127),
    ],
)
def test_weights_have_seven_bits_wherever_vnni_is_not_used(features, cap, largest, monkeypatch):
    monkeypatch.setattr(instructions, "cpu_features", features.split)
    monkeypatch.setattr(os, "environ", dict.fromkeys(CAPS, cap))
    assert instructions.largest_weight() == largest


def test_caps_that_differ_are_refused(monkeypatch):
    monkeypatch.setattr(os, "environ", dict(zip(CAPS, ("AVX2", "AVX512_CORE"), strict=True)))
    with pytest.raises(BackendError, match="to the same value"):
        openvino.import_openvino()


def test_a_containers_limits_set_the_threads_and_the_plane(monkeypatch):
    monkeypatch.setattr(openvino, "thread_limit", lambda: 1)
    monkeypatch.setattr(base, "usable_memory", lambda: 2**30)
    backend = backends.open_backend(Model.load("brain"), "openvino", precision="fp32")
    assert (len(backend.lanes), backend.max_plane) == (1, 192)
