"""Everything around the network, at 512x512x600."""

import itertools
import time

import numpy as np
import pytest
from skimage.exposure import equalize_adapthist

from benchmarks import baselines, paper, scans
from export.untrained import untrained
from runtime.backends.base import Backend, BlockingLane
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.kernels.clahe import equalise_and_standardise
from runtime.pipeline.run import segment_scan

SPEC = untrained("dense_unet3d", width=1)[2]
MIN_VOXELS = SPEC.clean_up.min_voxels


@pytest.fixture(scope="module")
def specked():
    mask = scans.spine_with_specks()
    clean_up(cleaned := mask.copy(), SPEC, 1)
    return mask, cleaned


@pytest.fixture(scope="module")
def paper_job(source_ct):
    return paper.make_job("spine", source_ct)


@pytest.mark.parametrize("shape", ["an organ", "the headline job's mask", "a chequered pattern"])
def test_outside_the_network(timed, large_ct, specked, shape, request):
    """The network is replaced by a replay of its logits, which costs nothing. All the rest runs on this thread."""
    if shape == "an organ":
        mask = specked[0]
    else:
        mask = paper.sample_mask(request.getfixturevalue("paper_job"), air=shape == "a chequered pattern")
    logits = np.where(mask, np.float32(9), np.float32(-9)).reshape(-1, 1, 1, SPEC.slabs.keep, 512, 512)
    replay, last_slab, tails = itertools.cycle(logits), [0.0], []

    def network(_):
        last_slab[0] = time.perf_counter()
        return next(replay)

    def segment():
        result = segment_scan(large_ct, SPEC, Backend("replay", "cpu", "fp32", [BlockingLane(network) for _ in "ab"]))
        tails.append(time.perf_counter() - last_slab[0])
        return result

    result, row = timed("all but the network, the paper's spine job", shape, segment, rounds=5, warm_up=1)
    row |= {stage: round(seconds, 3) for stage, seconds in result.timings.items()}
    row["after the last slab"] = round(float(np.median(tails[1:])), 3)
    assert result.organs[0].voxels == np.count_nonzero(CLEANERS["cc3d"](mask.copy()))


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


@pytest.mark.parametrize("contender", ["slabseg", "scikit-image"])
def test_clahe(timed, small_ct, contender):
    """At the Sensor3D paper's size and window."""
    planes = ((small_ct.voxels[:, ::4, ::4].clip(-100, 400) + 100) / 500).astype(np.float32)

    def equalise():
        if contender == "scikit-image":
            return np.array([equalize_adapthist(plane, clip_limit=0.01) for plane in planes])
        equalise_and_standardise(equalised := planes.copy())
        return equalised

    equalised, row = timed("CLAHE of a 128x128 slice", contender, equalise, rounds=5, warm_up=1)
    row["seconds"] /= len(planes)
    assert np.corrcoef(equalised.ravel(), planes.ravel())[0, 1] > 0.8
