import re
import sys
from dataclasses import replace
from hashlib import sha256

import numpy as np
import onnx
import pytest

from export import build, convert
from export.convert import from_model, to_model_file
from export.networks import ARCHITECTURES
from export.networks.eager import kept_logits
from export.untrained import untrained
from runtime import ModelError, Segmenter
from runtime.backends import open_backend
from runtime.backends.tensorrt.engine import build_engine, log_of
from runtime.backends.torch.interpreter import OPERATORS as INTERPRETED
from runtime.model.file import Model, relative_error
from runtime.model.graph import OPERATORS
from tests.flops import graph_flops, network_flops
from tests.models import DENSE, SENSOR, model_bytes, random_network, spec_of, tiny_model
from tests.phantoms import phantom

EVERY_ARCHITECTURE = [(SENSOR if arch == "sensor3d" else replace(DENSE, arch=arch), 4) for arch in ARCHITECTURES]
VARIANTS = [
    (replace(DENSE, depth=16, classes=3), 14),
    (replace(DENSE, width=9), 4),
    (replace(DENSE, depth=16), 6),
    (replace(DENSE, depth=2), 2),
    (replace(DENSE, depth=5), 1),
    (replace(DENSE, arch="res_unet2d", depth=1), 1),
    (replace(SENSOR, width=9, classes=2), 1),
    (replace(SENSOR, depth=1), 3),
    (replace(SENSOR, depth=5), 2),
    (replace(SENSOR, recurrence="forward"), 2),
    (replace(SENSOR, recurrence="none"), 2),
]


@pytest.fixture(scope="module")
def paper_dense_unet():
    return Model.from_bytes(to_model_file(*untrained("dense_unet3d"), "")[0])


@pytest.fixture
def tensorrt_rtx():
    return pytest.importorskip("tensorrt_rtx", reason="needs the [rtx] extra")


@pytest.mark.parametrize(("config", "keep"), EVERY_ARCHITECTURE + VARIANTS)
def test_every_cpu_backend_equals_the_pytorch_network(config, keep):
    model = tiny_model(config, keep)
    slab = np.random.default_rng(0).random((model.spec.slabs.depth, 32, 16), np.float32)
    expected = kept_logits(from_model(model)[0], model.spec.slabs, slab[None, None])[0]
    for name in ("onnxruntime", "torch", "openvino"):
        backend = open_backend(model, name, "cpu", threads=1)
        if backend.precision == "fp32":
            np.testing.assert_allclose(backend.lanes[0].run(slab), expected, atol=1e-4)
        else:
            assert relative_error(backend.lanes[0].run(slab), expected) < 0.06


def test_sensor3d_takes_runs_of_any_length():
    model = tiny_model(SENSOR)
    lane, run = open_backend(model, "onnxruntime").lanes[0], np.random.default_rng(0).random((6, 8, 8), np.float32)
    singly = np.concatenate([lane.run(run[start : start + 3]) for start in range(4)], axis=1)
    np.testing.assert_allclose(singly, lane.run(run), atol=1e-5)


def test_graphs_use_just_the_operators_that_backends_run():
    used = {node.op_type for config in (DENSE, SENSOR) for node in tiny_model(config).graph("fp16").graph.node}
    assert used == OPERATORS and used <= INTERPRETED.keys()  # The others are for imported networks.
    assert not used & {"Loop", "Scan", "LSTM"}


def test_the_dense_unet_graph_saves_a_quarter_of_the_work(paper_dense_unet):
    slab = (8, 64, 64)
    plain = network_flops(untrained("dense_unet3d", 32)[1], slab)
    assert plain / np.prod(slab) == pytest.approx(743e3, rel=0.01)
    assert graph_flops(paper_dense_unet.graph("fp32"), slab) <= 0.75 * plain


def test_the_sensor3d_graph_shares_work_between_slices():
    model = Model.from_bytes(to_model_file(*untrained("sensor3d", width=16), "")[0])
    config = from_model(model)[1]
    plain = network_flops(config, (3, 128, 128))
    # The paper's count also has the convolutions of each LSTM's initial state of zeros, which our network never runs.
    zero_states = 2 * 2 * 9 * (4 * 128 * 128 * 16**2 + 4 * 16 * 16 * 128**2)
    assert 16 * (plain + zero_states) == pytest.approx(156e9, rel=0.01)
    assert graph_flops(model.graph("fp32"), (18, 128, 128)) / 16 <= 0.72 * plain


@pytest.mark.parametrize("gain", [3e4, 1e7, np.nan])
def test_an_fp16_overflow_is_refused(gain):
    network = random_network(replace(SENSOR, batch_norm=False))
    network.conv_17.weight.data *= gain  # The LSTM after it would hide the infinities.
    network.conv_15.bias.data += 3
    with pytest.raises(ModelError, match="overflow FP16"):
        to_model_file(network, SENSOR, spec_of(SENSOR), "")


def test_a_graph_that_differs_from_its_network_is_refused(monkeypatch):
    lower = convert.lower_unet
    monkeypatch.setattr(convert, "lower_unet", lambda graph, *rest: graph.node("Add", lower(graph, *rest), 0.001))
    with pytest.raises(ModelError, match="FP32 graph differs"):
        to_model_file(random_network(DENSE), DENSE, spec_of(DENSE), "")


def test_a_model_file_exports_again_to_the_same_bytes():
    model = tiny_model()
    assert to_model_file(*from_model(model), model.spec, model.card)[0] == model_bytes()


@pytest.mark.parametrize(("arch", "name"), build.SHIPPED_WEIGHTS.items())
def test_the_command_works_as_written_from_any_folder(arch, name, tmp_path, monkeypatch, tensorrt_rtx):
    monkeypatch.chdir(tmp_path)
    assert build.main(["--arch", arch, "--onnx", "plain.onnx"]) == 0
    built, shipped = Model.load(f"{arch}.slabseg"), Model.load(name)
    assert (built.spec, built.card) == (shipped.spec, shipped.card)
    assert sha256(built.members["weights.bin"]).digest() == sha256(shipped.members["weights.bin"]).digest()
    assert built.int8 == shipped.int8
    onnx.checker.check_model("plain.onnx", full_check=True)
    assert build.has_nvidia_driver() or (tmp_path / f"{arch}.engine").stat().st_size > 100_000


def test_random_weights_need_the_flag_and_mark_the_model(tmp_path, capsys):
    options = ["--arch", "unet3d", "-o", str(tmp_path / "m.slabseg"), "--no-engine"]
    assert build.main(options) == 4
    assert "--random-weights" in capsys.readouterr().err and not any(tmp_path.iterdir())
    assert build.main([*options, "--random-weights", "--width", "2"]) == 0
    assert "for timing only" in Segmenter(tmp_path / "m.slabseg").segment(phantom()).warnings[0]


def test_without_tensorrt_the_command_says_how_to_get_it(tmp_path, monkeypatch, capsys):
    for module in ("tensorrt", "tensorrt_rtx"):
        monkeypatch.setitem(sys.modules, module, None)
    assert build.main(["--arch", "unet2d", "--random-weights", "--width", "1", "-o", str(tmp_path / "m.slabseg")]) == 0
    assert "[rtx]" in capsys.readouterr().out


@pytest.mark.parametrize(("config", "keep"), EVERY_ARCHITECTURE)
def test_a_real_fp16_engine_builds_for_every_architecture(config, keep, tensorrt_rtx):
    model = tiny_model(config, keep)
    inner = onnx.shape_inference.infer_shapes(model.graph("fp16")).graph.value_info
    assert {value.type.tensor_type.elem_type for value in inner} == {onnx.TensorProto.FLOAT16}
    assert len(build_engine(tensorrt_rtx, model, 128, for_this_gpu=False)) > 10_000


def test_the_paper_size_engine_plans_under_4_gb(paper_dense_unet, tensorrt_rtx):
    engine = build_engine(tensorrt_rtx, paper_dense_unet, 512, for_this_gpu=False)
    planned = re.findall(r"Total Activation Memory: (\d+)", "\n".join(log_of(tensorrt_rtx).messages))
    assert 1e8 < max(map(int, planned)) + len(engine) < 4e9
    assert len(engine) < 2.5 * 43_767_041  # Two bytes a weight.
