from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import Scan
from runtime.pipeline.view import ModelView
from tests.phantoms import ORIENTATIONS, THRESHOLD_SPEC, phantom, restored_scan, threshold_result

CT = replace(THRESHOLD_SPEC, modality="CT")


def in_air(before, after):
    scan = phantom((9, 21, 18))
    return Scan(np.pad(scan.voxels, [(0, 0), *zip(before, after, strict=True)], constant_values=-1000), scan.affine)


@given(
    st.sampled_from(ORIENTATIONS),
    *[st.tuples(st.integers(0, 70), st.integers(0, 70))] * 2,
    st.sampled_from([None, 0.3, 0.8, 2.5]),
    st.tuples(*[st.floats(0, 1)] * 3),
)
def test_leaving_out_air_changes_no_voxel_and_loses_no_speck(orientation, before, after, mm, speck):
    scan = in_air(before, after)
    scan.voxels[tuple(np.rint(np.multiply(speck, np.subtract(scan.voxels.shape, 1))).astype(int))] = 100
    scan, changes = restored_scan(scan, *orientation), {"modality": "CT", "spacing": (mm, mm, None)}
    cropped, whole = (threshold_result(scan, {"skip_empty": skip}, **changes).mask for skip in (True, False))
    assert whole.any()
    np.testing.assert_array_equal(cropped, whole)


@pytest.mark.parametrize(("modality", "planes"), [("CT", (32, 32)), ("MR", (160, 128)), ("any", (160, 128))])
def test_only_a_ct_model_leaves_out_air(modality, planes):
    view = ModelView(in_air((70, 38), (69, 72)), replace(CT, modality=modality), skip_air=True)
    assert view.grid.shape[1:] == planes


def test_tissue_in_line_with_a_nan_stays_and_a_scan_of_air_is_empty():
    scan = Scan(np.full((4, 96, 96), -1000, np.float32), np.eye(4))
    assert not threshold_result(scan, modality="CT").mask.any()
    scan.voxels[0, 5, 5] = scan.voxels[0, 90, 90] = 100
    scan.voxels[3, 90, 90] = np.nan
    np.testing.assert_array_equal(threshold_result(scan, modality="CT").mask, scan.voxels > 50)
