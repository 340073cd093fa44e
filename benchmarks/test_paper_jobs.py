"""The Dense-U-Net paper's two jobs at its size, on every voxel, from array to cleaned mask. Weights are untrained."""

import math
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from benchmarks import baselines, scans
from export.convert import to_model_file
from export.networks.eager import kept_logits
from export.untrained import CARD, untrained
from runtime import BackendError, Segmenter
from runtime.backends import CANDIDATES
from runtime.model.file import Model
from runtime.model.spec import CleanUp
from runtime.pipeline.view import ModelView

FOREGROUND_SHARE, LOGIT_DEVIATION = 0.025, 2
GPU_LIMIT_SECONDS = 60
HAS_GPU = torch.cuda.is_available()
JOBS = {"spine": ((600, 512, 512), 8), "brain": ((256, 400, 400), 16)}


def on(device, *values):
    return pytest.param(*values, device, marks=[pytest.mark.gpu] * (device == "cuda"))


@pytest.fixture(scope="module", params=JOBS)
def job(request, source_ct, pytestconfig):
    shape, depth = JOBS[request.param]
    network, config, spec = untrained("dense_unet3d", depth=depth)
    if request.param == "brain":
        spec = replace(spec, threshold=0.5, clean_up=CleanUp())
    scan, middle = scans.resized(source_ct, shape), shape[0] // 2 // spec.slabs.keep * spec.slabs.keep
    whole = HAS_GPU or pytestconfig.getoption("full")
    calibrate(network, spec, scan, range(0, shape[0], shape[0] // 8) if whole else [middle])
    return SimpleNamespace(
        title=f"paper's {request.param} job, {'x'.join(map(str, shape[::-1]))}, width 32, untrained weights",
        network=network,
        model=Model.from_bytes(to_model_file(network, config, spec, CARD)[0]),
        spec=spec,
        scan=scan,
        middle=middle,
        slabs=math.ceil(shape[0] / spec.slabs.keep),
    )


def calibrate(network, spec, scan, starts):
    """Scale and shift the head so that 2.5% of these slabs' voxels pass the threshold."""
    view, plan = ModelView(scan, spec), spec.slabs
    slab, logits = np.empty((plan.depth, *view.grid.shape[1:]), np.float32), []
    network.to("cuda" if HAS_GPU else "cpu")
    for start in starts:
        view.fill(slab, range(start - plan.margin, start - plan.margin + plan.depth))
        logits.append(kept_logits(network, plan, slab[None, None]))
    head, gain = network.cpu().head, LOGIT_DEVIATION / float(np.std(logits))
    head.weight.data *= gain
    head.bias.data = (head.bias.data - float(np.quantile(logits, 1 - FOREGROUND_SHARE))) * gain + spec.logit_threshold
    if HAS_GPU:
        torch.cuda.empty_cache()


@pytest.mark.parametrize(("backend", "device"), [on(device, name) for name, device, *_ in CANDIDATES])
def test_slabseg(timed, job, backend, device, pytestconfig):
    free_before = torch.cuda.mem_get_info()[0] if HAS_GPU else 0
    try:
        segmenter = Segmenter(job.model, backend=backend, device=device)
    except BackendError as error:
        pytest.skip(str(error))
    on_gpu, keep = device == "cuda", job.spec.slabs.keep
    slabs = job.slabs if on_gpu or pytestconfig.getoption("full") else 3 if backend == "openvino" else 1
    part = None if slabs == job.slabs else (job.middle, job.middle + slabs * keep)
    with segmenter:
        segmenter.segment(replace(job.scan, voxels=job.scan.voxels[:1, :16, :16]))  # Loads the kernels.
        result, row = timed(
            job.title,
            f"slabseg, {backend} on {device}",
            lambda: segmenter.segment(job.scan, slices=part),
            rounds=3 if on_gpu else 1,
            warm_up=int(on_gpu),
            scale=job.slabs / slabs,
            gpu=on_gpu and segmenter.device,
        )
        share = result.organs[0].voxels / result.mask[result.slices.start : result.slices.stop].size
        row |= {
            "precision": result.precision,
            "foreground after clean-up": f"{share:.1%}",
            "components": result.organs[0].components,
        }
        if on_gpu and HAS_GPU:
            row |= {
                "gpu": torch.cuda.get_device_name(),
                "GB": round((free_before - torch.cuda.mem_get_info()[0]) / 1e9, 1),
            }
            row["busy"] = f"{gpu_seconds(lambda: segmenter.segment(job.scan)) / row['seconds']:.0%}"
    if HAS_GPU:
        torch.cuda.empty_cache()
    assert share > 0 and (not on_gpu or row["seconds"] < GPU_LIMIT_SECONDS)


def gpu_seconds(function):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        function()
    return sum(event.self_device_time_total for event in profile.key_averages() if "Memcpy" not in event.key) / 1e6


@pytest.mark.parametrize(
    ("tuning", "device"),
    [on(device, tuning) for device in ("cuda", "cpu") for tuning in ("default", "half", "compiled")],
)
def test_monai(timed, job, tuning, device, pytestconfig):
    pytest.importorskip("monai")
    on_gpu, voxels = device == "cuda", job.scan.voxels
    whole = on_gpu or pytestconfig.getoption("full")
    if on_gpu and not HAS_GPU:
        pytest.skip("PyTorch sees no GPU")
    if tuning == "compiled" and not whole:
        pytest.skip("test_networks.py times torch.compile on the CPU")
    if tuning == "default":
        network = baselines.plain(job.network).to(device)
    else:
        network = baselines.at_its_best(job.network, device, compiled=tuning == "compiled")
    part = voxels if whole else voxels[job.middle :][: job.spec.slabs.depth]
    with torch.backends.cudnn.flags(enabled=True, benchmark=tuning != "default"):
        baselines.sliding_window(
            network, voxels[: job.spec.slabs.depth] if whole else part[:, :16, :16], job.spec, device
        )
        mask, _ = timed(
            job.title,
            f"MONAI sliding window on {device}, {tuning}",
            lambda: baselines.sliding_window(network, part, job.spec, device),
            scale=1 if whole else job.slabs,
            gpu=on_gpu and torch.cuda.get_device_name(),
        )
    assert mask.shape == part.shape
