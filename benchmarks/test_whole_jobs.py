"""The shipped models from file to file, start-up included, beside their peers."""

import sys
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import scans
from benchmarks.processes import SLABSEG, time_process
from export.convert import to_model_file
from export.untrained import CARD, untrained
from runtime import Segmenter, read_scan
from runtime.model.spec import CleanUp
from runtime.writers.volume import write_volume
from tests.phantoms import slices_of

HEAD_JOB, CT_JOB = "1 mm head, whole process", "512x512x600 CT, whole process"
FLOOR = """
import sys, SimpleITK
image = SimpleITK.ReadImage(sys.argv[1])
mask = SimpleITK.Image(image.GetSize(), SimpleITK.sitkUInt8)
mask.CopyInformation(image)
SimpleITK.WriteImage(mask, sys.argv[2])
"""
DEEPBET = "import sys, deepbet; deepbet.run_bet([sys.argv[1]], mask_paths=[sys.argv[2]], no_gpu=True)"


@pytest.fixture
def head():
    if not scans.COLIN27.exists():
        pytest.skip("needs Debian's mricron-data")
    return scans.COLIN27


@pytest.fixture(scope="module")
def ct_file(large_ct, tmp_path_factory):
    write_volume(large_ct, large_ct.voxels[None], path := tmp_path_factory.mktemp("whole") / "ct.nii.gz")
    yield path
    path.unlink()


@pytest.fixture
def mask(tmp_path):
    return tmp_path / "mask.nii.gz"


def segment(scan, model, mask):
    return *SLABSEG, "segment", scan, "--model", model, "--device", "cpu", "-o", mask


def test_brain(timed, head, mask):
    time_process(timed, HEAD_JOB, "slabseg brain, OpenVINO", segment(head, "brain", mask), rounds=5)
    assert read_scan(mask).voxels.any()


def test_deepbet(timed, head, mask):
    pytest.importorskip("deepbet")
    time_process(timed, HEAD_JOB, "deepbet", (sys.executable, "-c", DEEPBET, head, mask))
    ours, theirs = Segmenter("brain").segment(head).mask, read_scan(mask).voxels
    assert 2 * np.sum(ours & theirs) / (ours.sum() + theirs.sum()) >= 0.97


def test_floor(timed, ct_file, mask):
    time_process(timed, CT_JOB, "SimpleITK, only reading and writing", (sys.executable, "-c", FLOOR, ct_file, mask))
    assert mask.exists()


@pytest.mark.parametrize("model", ["liver", "spine"])
def test_ct_model(timed, ct_file, model, mask):
    time_process(timed, CT_JOB, f"slabseg {model}, OpenVINO", segment(ct_file, model, mask))
    assert read_scan(mask).voxels.shape == (600, 512, 512)


def test_monai_with_the_spine_weights(timed, ct_file, mask):
    pytest.importorskip("monai")
    command = (sys.executable, "-m", "benchmarks.baselines", "spine", ct_file, mask)
    time_process(timed, CT_JOB, "MONAI pipeline with the spine weights, half", command, rounds=1, warm_up=0)
    ours, theirs = Segmenter("spine").segment(ct_file).mask, read_scan(mask).voxels
    assert 2 * np.sum(ours & theirs) >= 0.9 * (ours.sum() + theirs.sum())


def test_width_8_on_every_voxel(timed, ct_file, mask, tmp_path):
    network, config, spec = untrained("dense_unet3d", width=8, depth=16)
    (model := tmp_path / "m.slabseg").write_bytes(
        to_model_file(network, config, replace(spec, clean_up=CleanUp()), CARD)[0]
    )
    contender = "slabseg untrained width 8, every voxel, OpenVINO"
    time_process(timed, CT_JOB, contender, segment(ct_file, model, mask), rounds=1, warm_up=0)
    assert mask.exists()


@pytest.mark.parametrize("model", ["brain", "liver", "spine"])
def test_in_a_running_application(timed, model, request):
    scan = read_scan(request.getfixturevalue("head")) if model == "brain" else request.getfixturevalue("large_ct")
    with Segmenter(model) as segmenter:
        contender = f"{model}, {segmenter.backend} on {segmenter.device}"
        result, row = timed(
            "Segmenter.segment, array to mask", contender, lambda: segmenter.segment(scan), rounds=2, warm_up=1
        )
    row |= {stage: round(seconds, 3) for stage, seconds in result.timings.items() if stage != "total"}
    assert result.mask.shape == scan.voxels.shape


@pytest.mark.parametrize("model", ["liver", "untrained paper-size sensor3d"])
def test_from_a_pushed_slice_to_its_mask(timed, small_ct, model, tmp_path):
    if model != "liver":
        (tmp_path / "m.slabseg").write_bytes(to_model_file(*untrained("sensor3d"), CARD)[0])
    with Segmenter(model if model == "liver" else tmp_path / "m.slabseg") as segmenter:
        stream, pieces = segmenter.stream(starts_at_end=True), iter(slices_of(small_ct))
        contender = f"{model}, {segmenter.backend} on {segmenter.device}"
        job = "from pushing a 512x512 slice to the mask that it completes"
        masks, _ = timed(job, contender, lambda: stream.push(next(pieces)), rounds=15, warm_up=8)
    assert len(masks) == 1
