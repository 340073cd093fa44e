"""Clean-up keeps a column of pieces, and drops those away from it."""

import numpy as np
import pytest

from runtime import Scan
from runtime.model.spec import CleanUp
from tests.phantoms import ORIENTATIONS, restore, restored_scan, threshold_result


@pytest.mark.parametrize(("order", "flips"), ORIENTATIONS[::13])
def test_small_pieces_stay_along_a_chain_and_a_large_one_beyond_a_gap(order, flips):
    column = np.zeros((50, 30, 12), np.int16)
    column[1:11, 2:10, 2:10] = 100
    column[[14, 18, 22], 4:7, 4:7] = 100  # Each is 12 mm from the one before.
    column[40:44, 2:10, 2:10] = 100
    voxels = column.copy()
    voxels[2:5, 26:29, 4:7] = 100  # 32 mm to the side.
    voxels[30, 4:7, 4:7] = 100  # 28 mm from the chain's end.
    scan = restored_scan(Scan(voxels, np.diag([1.0, 2, 4, 1])), order, flips)
    result = threshold_result(scan, clean_up=CleanUp(max_gap_mm=20))
    np.testing.assert_array_equal(result.mask, restore(column > 0, order, flips))
    assert result.organs[0].removed_components == 2


@pytest.mark.parametrize(("order", "flips"), ORIENTATIONS[::13])
def test_a_piece_inside_the_curve_of_the_column_is_apart_from_it(order, flips):
    column = np.zeros((60, 50, 12), np.int16)
    for z, plane in enumerate(column):
        y = round(38 * np.sin(np.pi * z / 59))
        plane[y : y + 10, 2:10] = 100
    column[30, 33, 4:8] = 100  # 8 mm before the column.
    voxels = column.copy()
    voxels[27:33, 8:14, 3:9] = 100
    scan = restored_scan(Scan(voxels, np.diag([2.0, 2, 2, 1])), order, flips)
    result = threshold_result(scan, clean_up=CleanUp(max_gap_mm=10))
    np.testing.assert_array_equal(result.mask, restore(column > 0, order, flips))
