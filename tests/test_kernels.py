"""Each kernel against SciPy, SimpleITK or scikit-image, on generated inputs."""

from dataclasses import replace

import numpy as np
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage
from skimage.exposure import equalize_adapthist

from runtime import Scan
from runtime.model.spec import CleanUp, Normalisation, Slabs
from runtime.pipeline.clean_up import clean_up
from runtime.pipeline.kernels.clahe import equalise_and_standardise
from runtime.pipeline.kernels.components import ComponentFinder
from runtime.pipeline.stitch import Stitcher
from runtime.pipeline.view import ModelView
from tests.phantoms import ORIENTATIONS, THRESHOLD_SPEC, phantom, restored_scan, threshold_result

seeds = st.integers(0, 2**31)
shapes = st.tuples(*[st.integers(1, 14)] * 3)
UNPADDED = replace(THRESHOLD_SPEC, slabs=Slabs(1, 1, plane_multiple=1))
CUBE = np.ones((3, 3, 3))


def noise(seed, shape, dtype=np.float32):
    return Scan(np.random.default_rng(seed).uniform(0, 100, shape).astype(dtype), np.eye(4))


@pytest.mark.parametrize(("order", "flips"), ORIENTATIONS)
def test_orientation_equals_simpleitk(order, flips):
    scan = restored_scan(noise(0, (4, 5, 6)), order, flips)
    image = SimpleITK.GetImageFromArray(scan.voxels)
    image.SetDirection(scan.affine[:3, :3].ravel())
    expected = SimpleITK.GetArrayFromImage(SimpleITK.DICOMOrient(image, "LPS"))
    np.testing.assert_allclose(ModelView(scan, UNPADDED).whole() * 100, expected, atol=1e-4)


@given(seeds, shapes, st.tuples(*[st.floats(0.3, 0.99)] * 3), st.sampled_from([np.int16, np.uint8, np.float32]))
def test_upsampling_is_linear_interpolation(seed, shape, spacing, dtype):
    scan = noise(seed, shape, dtype)
    view = ModelView(scan, replace(THRESHOLD_SPEC, spacing=spacing))
    points = np.meshgrid(*(axis.offset + axis.step * np.arange(axis.size) for axis in view.grid), indexing="ij")
    expected = ndimage.map_coordinates(scan.voxels / 100, points, order=1, mode="nearest")
    np.testing.assert_allclose(view.whole(), expected, atol=1e-5)


@given(seeds, shapes, st.tuples(*[st.integers(1, 4)] * 3))
def test_downsampling_averages_as_simpleitk_bins(seed, shape, factors):
    scan = noise(seed, np.multiply(shape, factors[::-1]))
    expected = SimpleITK.GetArrayFromImage(SimpleITK.BinShrink(SimpleITK.GetImageFromArray(scan.voxels), factors))
    np.testing.assert_allclose(ModelView(scan, replace(UNPADDED, spacing=factors)).whole() * 100, expected, atol=1e-3)


@given(seeds, st.floats(-50, 40), st.floats(45, 150))
def test_window_equals_simpleitk(seed, low, high):
    scan = noise(seed, (3, 4, 50))
    expected = SimpleITK.IntensityWindowing(SimpleITK.GetImageFromArray(scan.voxels), low, high, 0, 1)
    found = ModelView(scan, replace(UNPADDED, normalisation=Normalisation("window", low, high))).whole()
    np.testing.assert_allclose(found, SimpleITK.GetArrayFromImage(expected), atol=1e-5)


def test_nan_and_infinity_fall_inside_the_window():
    scan = Scan(np.array([[[np.nan, -np.inf, np.inf, 50]]], np.float32), np.eye(4))
    assert ModelView(scan, UNPADDED).whole().ravel().tolist() == [0, 0, 1, 0.5]


def test_percentiles_ignore_gain_offset_and_air():
    spec = replace(UNPADDED, normalisation=Normalisation("percentile", 1, 99))
    voxels = phantom().voxels * noise(0, (23, 37, 30)).voxels
    plain = ModelView(Scan(voxels, np.eye(4)), spec).whole()
    np.testing.assert_allclose(ModelView(Scan(7 * voxels + 300, np.eye(4)), spec).whole(), plain, atol=1e-5)
    padded = ModelView(Scan(np.pad(voxels, ((0, 60), (0, 0), (0, 0))), np.eye(4)), spec).whole()
    np.testing.assert_allclose(padded[:23], plain, atol=2e-3)


def test_clahe_follows_scikit_image():
    plane = ndimage.gaussian_filter(np.random.default_rng(0).standard_normal((800, 800)), 15)
    plane = ((plane - plane.min()) / np.ptp(plane)).astype(np.float32) ** 3
    expected = equalize_adapthist(plane, clip_limit=0.01)
    equalise_and_standardise(found := plane[None].copy())
    assert (found.mean(), found.std()) == pytest.approx((0, 1), abs=1e-4)
    # The two spread the clipped counts differently, so they agree closely but not to the bit.
    expected, plain = ((x - x.mean()) / x.std() for x in (expected, plane))
    assert np.abs(found[0] - expected).mean() < min(0.06, np.abs(plain - expected).mean() / 4)


@given(seeds, shapes, st.tuples(*[st.floats(0.5, 3)] * 3), st.integers(1, 3), st.integers(1, 5))
def test_stitching_interpolates_logits_as_scipy(seed, shape, spacing, classes, keep):
    spec = replace(THRESHOLD_SPEC, spacing=spacing, labels=tuple("abc"[:classes]), threshold=0.6)
    grid = ModelView(noise(seed, shape), spec).grid
    logits = np.random.default_rng(seed).standard_normal((classes, *grid.shape), np.float32)
    mask, probabilities = np.zeros(shape, np.uint8), np.zeros((classes, *shape), np.float32)
    stitcher = Stitcher(grid, spec, mask, slices=range(shape[0]), probabilities=probabilities)
    for first in range(0, grid.z.size, keep):
        stitcher.add(range(grid.z.size)[first : first + keep], logits[:, first : first + keep].copy())

    points = np.meshgrid(*((np.arange(a.scan_size) - a.offset) / a.step for a in grid), indexing="ij")
    fine = np.array([ndimage.map_coordinates(volume, points, order=1, mode="nearest") for volume in logits])
    np.testing.assert_array_equal(mask, (fine.argmax(0) + 1) * (fine.max(0) > spec.logit_threshold))
    np.testing.assert_allclose(probabilities, np.exp(fine) / (1 + np.exp(fine).sum(0)), atol=1e-5)


def speckled(seed, shape, density, labels=1):
    random = np.random.default_rng(seed)
    return (random.integers(1, labels + 1, shape) * (random.random(shape) < density)).astype(np.uint8)


@given(seeds, st.tuples(st.integers(1, 6), st.integers(1, 8), st.integers(1, 200)), st.floats(0, 1), st.integers(1, 3))
def test_components_equal_scipy(seed, shape, density, labels):
    mask, expected = speckled(seed, shape, density**3, labels), []
    for value in range(1, labels + 1):
        numbered, _ = ndimage.label(mask == value, CUBE)
        for number, box in enumerate(ndimage.find_objects(numbered), start=1):
            corners = [[part.start for part in box], [part.stop - 1 for part in box]]
            expected.append((value, np.sum(numbered == number), *corners))
    found = ComponentFinder(mask).finish()
    assert sorted(zip(found.label, found.size, found.low.tolist(), found.high.tolist(), strict=True)) == sorted(
        expected
    )


@given(seeds, shapes, st.integers(0, 6), st.booleans())
def test_clean_up_equals_scipy(seed, shape, min_voxels, keep_largest):
    mask = np.pad(speckled(seed, shape, 0.1), 1)
    numbered, _ = ndimage.label(mask, CUBE)
    sizes = np.bincount(numbered.ravel(), mask.ravel())
    expected = (sizes >= max(1, min_voxels, sizes.max() * keep_largest))[numbered]
    (organ,) = clean_up(mask, replace(THRESHOLD_SPEC, clean_up=CleanUp(min_voxels, 0, keep_largest)), 1)
    np.testing.assert_array_equal(mask, expected)
    assert (organ.voxels, organ.components) == (expected.sum(), ndimage.label(expected, CUBE)[1])


def test_lobes_that_leave_the_view_together_both_stay():
    voxels = np.zeros((8, 20, 20), np.int16)
    voxels[:4, 2:9, 2:9] = voxels[:2, 12:15, 12:15] = 100
    expected = voxels > 0
    voxels[5:7, 12:15, 12:15] = 100
    result = threshold_result(Scan(voxels, np.eye(4)), clean_up=CleanUp(keep_largest=True))
    np.testing.assert_array_equal(result.mask, expected)
