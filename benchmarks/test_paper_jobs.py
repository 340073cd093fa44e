"""The Dense-U-Net paper's two jobs at its size, on every voxel, from array to cleaned mask. Weights are untrained."""

import time
from dataclasses import replace

import pytest
import torch

from benchmarks import baselines, paper
from runtime import Segmenter
from runtime.backends import FOR_OUR_MODELS
from runtime.backends.base import AbsentError

GPU_LIMIT_SECONDS = 60
HAS_GPU = torch.cuda.is_available()


def on(device, *values):
    return pytest.param(*values, device, marks=[pytest.mark.gpu] * (device == "cuda"))


@pytest.fixture(scope="module", params=paper.JOBS)
def job(request, source_ct, pytestconfig):
    whole = HAS_GPU or pytestconfig.getoption("full")
    device = "cuda" if HAS_GPU else "cpu"
    return paper.make_job(request.param, source_ct, device=device, blocks=paper.BLOCKS if whole else 1)


def time_slabseg(timed, job, backend, device, slabs):
    on_gpu, first = device == "cuda", job.blocks[0].start
    part = None if slabs == job.slabs else (first, first + slabs * job.model.spec.slabs.keep)
    with Segmenter(job.model, backend=backend, device=device) as segmenter:
        segmenter.segment(replace(job.scan, voxels=job.scan.voxels[:1, :16, :16]))  # Loads the kernels.
        result, row = timed(
            job.title,
            f"slabseg, {backend} on {device}",
            lambda: segmenter.segment(job.scan, slices=part),
            rounds=3 if on_gpu else 1,
            warm_up=int(on_gpu),
            scale=job.slabs / slabs,
            gpu=on_gpu and (torch.cuda.get_device_name() if HAS_GPU else segmenter.device),
        )
    row |= {"precision": result.precision, "components": result.organs[0].components}
    row |= {stage: round(seconds, 3) for stage, seconds in result.timings.items()}
    row["foreground after clean-up"] = f"{paper.foreground(result):.2%}"
    assert (result.backend, result.precision) == (backend, paper.expected_precision(backend, device))
    assert not on_gpu or row["seconds"] < GPU_LIMIT_SECONDS


def test_headline(timed, source_ct, pytestconfig):
    if not pytestconfig.getoption("headline"):
        pytest.skip("needs --headline")
    job = paper.make_job("spine", source_ct)
    time_slabseg(timed, job, "openvino", "cpu", job.slabs)


@pytest.mark.parametrize(("backend", "device"), [on(candidate.device, candidate.name) for candidate in FOR_OUR_MODELS])
def test_slabseg(timed, job, backend, device, pytestconfig):
    whole, block = device == "cuda" or pytestconfig.getoption("full"), job.blocks[0][:: job.model.spec.slabs.keep]
    try:
        time_slabseg(timed, job, backend, device, job.slabs if whole else len(block) if backend == "openvino" else 1)
    except AbsentError as error:  # One that is present but broken fails.
        pytest.skip(str(error))


@pytest.mark.parametrize(
    ("tuning", "device"),
    [on(device, tuning) for device in ("cuda", "cpu") for tuning in ("default", "half", "compiled")],
)
def test_monai(timed, job, tuning, device, pytestconfig, monkeypatch):
    """Its time leaves out SciPy's slow clean-up, which is given beside it."""
    pytest.importorskip("monai")
    on_gpu, voxels, spec = device == "cuda", job.scan.voxels, job.model.spec
    whole = on_gpu or pytestconfig.getoption("full")
    if on_gpu and not HAS_GPU:
        pytest.skip("PyTorch sees no GPU")
    if tuning == "compiled" and not whole:
        pytest.skip("test_networks.py times torch.compile on the CPU")
    if tuning == "default":
        network = baselines.plain(job.network).to(device)
    else:
        network = baselines.at_its_best(job.network, device, compiled=tuning == "compiled")
    part = voxels if whole else voxels[job.blocks[0].start :][: spec.slabs.depth]
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", tuning != "default")
    baselines.sliding_window(network, voxels[: spec.slabs.depth] if whole else part[:, :16, :16], spec, device)
    mask, row = timed(
        job.title,
        f"MONAI sliding window on {device}, {tuning}, no clean-up",
        lambda: baselines.sliding_window(network, part, spec, device),
        scale=1 if whole else job.slabs,
        gpu=on_gpu and torch.cuda.get_device_name(),
    )
    assert mask.shape == part.shape and 0 < mask.mean() < 0.5
    if spec.clean_up.min_voxels:
        start = time.perf_counter()
        baselines.remove_small_with_scipy(mask, spec.clean_up.min_voxels)
        row["with SciPy's clean-up"] = round(
            row["seconds"] + (time.perf_counter() - start) * len(voxels) / len(part), 2
        )
