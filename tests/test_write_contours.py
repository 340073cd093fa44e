import numpy as np
from hypothesis import given, settings
from hypothesis.extra.numpy import array_shapes, arrays
from hypothesis.strategies import booleans, nothing
from scipy import ndimage
from skimage.measure import grid_points_in_poly

from runtime.writers.dicom.contours import trace_contours


@settings(max_examples=200)
@given(arrays(bool, array_shapes(min_dims=2, max_dims=2, max_side=12), elements=booleans(), fill=nothing()))
def test_each_region_is_one_polygon_of_exactly_its_pixels(noise):
    for inside in (noise, np.pad(noise, 1, constant_values=True)):
        regions, count = ndimage.label(inside)
        polygons = list(trace_contours(inside))
        assert len(polygons) == count
        for number, polygon in enumerate(polygons, start=1):
            np.testing.assert_array_equal(grid_points_in_poly(inside.shape, polygon[:, ::-1]), regions == number)
            x, y = polygon.T
            assert abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2 == np.count_nonzero(regions == number)


def test_a_rectangle_needs_only_its_corners():
    (polygon,) = trace_contours(np.ones((3, 5), bool))
    assert sorted(polygon.tolist()) == [[-0.5, -0.5], [-0.5, 2.5], [4.5, -0.5], [4.5, 2.5]]
