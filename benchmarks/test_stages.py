"""Everything around the network, at 512x512x600."""

import itertools

import numpy as np
import pytest

from benchmarks import baselines, scans
from export.untrained import untrained
from runtime.backends.base import Backend, BlockingLane
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.run import segment_scan

SPEC = untrained("dense_unet3d", width=1)[2]
MIN_VOXELS = SPEC.clean_up.min_voxels


@pytest.fixture(scope="module")
def specked():
    mask = scans.spine_with_specks()
    clean_up(cleaned := mask.copy(), SPEC, 1)
    return mask, cleaned


def test_outside_the_network(timed, large_ct, specked):
    """The network is replaced by a replay of a spine's logits, which costs nothing."""
    mask, cleaned = specked
    logits = np.where(mask, np.float32(9), np.float32(-9)).reshape(-1, 1, 1, SPEC.slabs.keep, 512, 512)
    replay = itertools.cycle(logits)
    backend = Backend("replay", "cpu", "fp32", [BlockingLane(lambda _: next(replay)) for _ in range(2)])
    job = "all but the network, the paper's spine job"
    result, row = timed(job, "slabseg", lambda: segment_scan(large_ct, SPEC, backend), rounds=3, warm_up=1)
    row |= {stage: round(seconds, 3) for stage, seconds in result.timings.items()}
    assert result.organs[0].voxels == cleaned.sum()


def with_slabseg(mask):
    clean_up(mask, SPEC, 1)
    return mask


def with_simpleitk(mask):
    itk = pytest.importorskip("SimpleITK")
    numbered = itk.RelabelComponent(itk.ConnectedComponent(itk.GetImageFromArray(mask), True), MIN_VOXELS, False)
    return itk.GetArrayViewFromImage(numbered) > 0


CLEANERS = {
    "slabseg": with_slabseg,
    "SimpleITK": with_simpleitk,
    "cc3d": lambda mask: pytest.importorskip("cc3d").dust(mask, MIN_VOXELS, 26, in_place=True, binary_image=True),
    "SciPy": lambda mask: baselines.remove_small_with_scipy(mask, MIN_VOXELS),
}


@pytest.mark.parametrize("cleaner", CLEANERS)
def test_clean_up(timed, specked, cleaner):
    CLEANERS[cleaner](np.ones((3, 3, 3), np.uint8))
    copies = [specked[0].copy() for _ in range(3 if cleaner != "SciPy" else 1)]
    found, _ = timed(
        "clean-up of a spine with specks", cleaner, lambda: CLEANERS[cleaner](copies.pop()), rounds=len(copies)
    )
    assert np.array_equal(found, specked[1])
