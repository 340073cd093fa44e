"""The shipped models from file to file, start-up included, beside their peers."""

import functools
import itertools
import sys
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest

from benchmarks import scans
from benchmarks.processes import AVX2, SLABSEG, expected_precision, time_process
from export.convert import to_model_file
from export.labelled.metrics import dice
from export.untrained import CARD, untrained
from runtime import Segmenter, read_scan
from runtime.backends import open_backend
from runtime.backends.base import Backend, BlockingLane
from runtime.model.file import Model
from runtime.model.spec import CleanUp
from runtime.pipeline.run import segment_scan
from runtime.sample import SAMPLE
from runtime.writers.volume import write_volume
from tests.phantoms import slices_of
from tests.processes import run

HEAD_JOB, CT_JOB = "1 mm head, whole process", "512x512x600 trunk, whole process"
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
def trunk(source_ct):
    return scans.trunk(source_ct)


@pytest.fixture(scope="module")
def ct_file(trunk, tmp_path_factory):
    write_volume(trunk, trunk.voxels[None], path := tmp_path_factory.mktemp("whole") / "ct.nii.gz")
    yield path
    path.unlink()


@pytest.fixture
def mask(tmp_path):
    return tmp_path / "mask.nii.gz"


def segment(scan, model, mask):
    return *SLABSEG, "segment", scan, "--model", model, "--device", "cpu", "-o", mask


@functools.cache
def plain_mask(model, path):
    """In FP32, on every voxel."""
    with Segmenter(model, device="cpu", precision="fp32") as segmenter:
        return segmenter.segment(path, skip_empty=False).mask


def time_model(timed, job, model, path, mask, *, cpu, rounds=3):
    contender = f"slabseg {model}" + ", AVX2 alone" * (cpu == "AVX2")
    said = time_process(timed, job, contender, segment(path, model, mask), rounds, **AVX2 if cpu == "AVX2" else {})
    assert said.endswith(f"with openvino on cpu in {expected_precision(model, limited_to_avx2=cpu == 'AVX2')}")
    expected = plain_mask(model, path)
    assert expected.any() and dice(read_scan(mask).voxels > 0, expected > 0) >= 0.99


@pytest.mark.parametrize("cpu", ["whole", "AVX2"])
def test_brain(timed, head, mask, cpu):
    time_model(timed, HEAD_JOB, "brain", head, mask, cpu=cpu, rounds=5)


def test_deepbet(timed, head, mask):
    pytest.importorskip("deepbet")
    time_process(timed, HEAD_JOB, "deepbet", (sys.executable, "-c", DEEPBET, head, mask))
    ours, theirs = Segmenter("brain").segment(head).mask, read_scan(mask).voxels
    assert 2 * np.sum(ours & theirs) / (ours.sum() + theirs.sum()) >= 0.97


def test_floor(timed, ct_file, mask):
    time_process(timed, CT_JOB, "SimpleITK, only reading and writing", (sys.executable, "-c", FLOOR, ct_file, mask))
    assert mask.exists()


@pytest.mark.parametrize("cpu", ["whole", "AVX2"])
@pytest.mark.parametrize("model", ["liver", "spine"])
def test_ct_model(timed, ct_file, model, mask, cpu):
    time_model(timed, CT_JOB, model, ct_file, mask, cpu=cpu)


def test_monai_with_the_spine_weights(timed, ct_file, mask):
    pytest.importorskip("monai")
    command = (sys.executable, "-m", "benchmarks.baselines", "spine", ct_file, mask)
    assert run(*command[:-2], SAMPLE, mask).returncode == 0  # The warm-up, on a small scan.
    time_process(timed, CT_JOB, "MONAI pipeline with the spine weights, half", command, rounds=1, warm_up=0)
    assert dice(plain_mask("spine", ct_file) > 0, read_scan(mask).voxels > 0) >= 0.9


def test_width_8_on_every_voxel(timed, ct_file, mask, tmp_path):
    network, config, spec = untrained("dense_unet3d", width=8, depth=16)
    (model := tmp_path / "m.slabseg").write_bytes(
        to_model_file(network, config, replace(spec, clean_up=CleanUp()), CARD)[0]
    )
    contender = "slabseg untrained width 8, every voxel, OpenVINO"
    said = time_process(timed, CT_JOB, contender, segment(ct_file, model, mask), rounds=1, warm_up=0)
    assert said.endswith(f"with openvino on cpu in {expected_precision(model)}") and mask.exists()


@pytest.mark.parametrize("model", ["brain", "liver", "spine"])
def test_in_a_running_application(timed, model, request):
    scan = read_scan(request.getfixturevalue("head")) if model == "brain" else request.getfixturevalue("trunk")
    with Segmenter(model, device="cpu") as segmenter:
        contender = f"{model}, {segmenter.backend} on {segmenter.device}"
        result, row = timed(
            "Segmenter.segment, array to mask", contender, lambda: segmenter.segment(scan), rounds=2, warm_up=1
        )
    row |= {stage: round(seconds, 3) for stage, seconds in result.timings.items() if stage != "total"}
    assert (result.backend, result.precision) == ("openvino", expected_precision(model)) and result.mask.any()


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


@pytest.mark.parametrize("judged", [True, False])
@pytest.mark.parametrize("model", ["brain", "liver", "spine"])
def test_the_plausibility_check_alone(timed, model, judged, request):
    """With the network's answers replayed, so that the check's cost is not lost in the network's noise."""
    scan = read_scan(request.getfixturevalue("head")) if model == "brain" else request.getfixturevalue("trunk")
    shipped, answers = Model.load(model), []
    with closing(open_backend(shipped, device="cpu")) as real:
        lane = BlockingLane(lambda slab: answers.append(real.lanes[0].run(slab[0])[None]) or answers[-1])
        segment_scan(scan, shipped.spec, Backend("record", "cpu", "fp32", [lane]))
    replay, spec = itertools.cycle(answers), shipped.spec if judged else replace(shipped.spec, limits=None)
    backend = Backend("replay", "cpu", "fp32", [BlockingLane(lambda _: next(replay))])
    job, contender = f"{model}, all but the network", "judged" if judged else "not judged"
    result, _ = timed(job, contender, lambda: segment_scan(scan, spec, backend), rounds=9, warm_up=1)
    assert result.mask.any() and (result.doubt is not None) == judged
