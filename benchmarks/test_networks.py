"""The paper-size networks alone, on the CPU, against PyTorch and against their plain graphs."""

import io
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import baselines, paper
from export.convert import to_model_file
from export.int8 import calibrate
from export.networks.eager import kept_logits
from export.untrained import CARD, untrained
from runtime.backends import open_backend
from runtime.backends.openvino import has_exact_int8, import_openvino
from runtime.model.file import Model, relative_error

PLANES = {"dense_unet3d": 256, "sensor3d": 128}


@pytest.fixture(scope="module", params=PLANES)
def case(request):
    network, config, spec = untrained(request.param)
    side, sensor = PLANES[request.param], request.param == "sensor3d"
    slab = np.random.default_rng(0).random((spec.slabs.depth, side, side), np.float32)
    # The plain Sensor3D makes one slice from each context.
    plain_input = slab[None, None, : config.depth]
    return SimpleNamespace(
        title=f"paper-size {request.param} alone, {'one slice' if sensor else 'one slab'} of {side}x{side}",
        network=network,
        model=Model.from_bytes(to_model_file(network, config, spec, CARD)[0]),
        slab=slab,
        plain_input=plain_input,
        slices=spec.slabs.keep if sensor else 1,
    )


@pytest.mark.parametrize("int8", [False, True])
def test_slabseg(timed, case, small_ct, int8):
    """With untrained weights, the INT8 row shows speed alone: whether a model's masks survive is decided at export."""
    if int8 and not has_exact_int8():
        pytest.skip("this CPU has no AVX2")
    crop = replace(small_ct, voxels=small_ct.voxels[:, 192:320, 192:320])
    backend = open_backend(
        replace(case.model, int8=calibrate(case.model, [crop], range(1)) if int8 else {}), "openvino"
    )
    assert backend.precision == ("int8" if int8 else paper.expected_precision("openvino", "cpu"))
    contender = f"slabseg's graph, OpenVINO {backend.precision}"
    logits, row = timed(case.title, contender, lambda: run_on_all_lanes(backend, case.slab), rounds=2, warm_up=1)
    row["seconds"] /= case.slices * len(backend.lanes)
    expected = kept_logits(case.network, case.model.spec.slabs, case.plain_input)[0]
    assert int8 or relative_error(logits[:, : expected.shape[1]], expected) < 0.1


def run_on_all_lanes(backend, slab):
    for lane in backend.lanes:
        lane.input(slab.shape)[...] = slab
        lane.start()
    return [lane.wait() for lane in backend.lanes][-1]


@pytest.mark.filterwarnings("ignore")
def test_plain_graph(timed, case):
    graph, example = io.BytesIO(), (torch.from_numpy(case.plain_input),)
    torch.onnx.export(baselines.plain(case.network), example, graph, dynamo=False)
    core = import_openvino().Core()
    bf16 = "BF16" in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")
    settings = {"INFERENCE_PRECISION_HINT": "bf16" if bf16 else "f32"}
    compiled = core.compile_model(core.read_model(graph.getvalue()), "CPU", settings)
    contender = f"plain graph, OpenVINO {'bf16' if bf16 else 'fp32'}"
    outputs, _ = timed(case.title, contender, lambda: compiled(case.plain_input), rounds=3, warm_up=1)
    assert np.isfinite(outputs[0]).all()


@pytest.mark.parametrize("tuning", ["eager FP32", "half, channels-last", "half, channels-last, torch.compile"])
@torch.inference_mode()
def test_pytorch(timed, case, tuning):
    best = baselines.at_its_best(case.network, "cpu", compiled="compile" in tuning)
    network, x = best if "half" in tuning else baselines.plain(case.network), torch.from_numpy(case.plain_input)
    logits, _ = timed(case.title, f"PyTorch, {tuning}", lambda: network(x), rounds=2, warm_up=1)
    assert logits.isfinite().all()
