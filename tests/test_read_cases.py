"""The awkward but ordinary scans of the test data, read in place."""

import json
import re

import numpy as np
import pytest
from scipy.ndimage import map_coordinates

from runtime import ScanError, read_scan
from tests.dicom_series import codes

CASE_COUNT = 45
CAUSES = {
    "dcm_enhanced_two_volumes": "2 volumes",
    "dcm_siemens_mosaic": "mosaic",
    "dcm_dicomdir_two_patients": "volumes",
    "dcm_rotating_mip": "not parallel",
    "dcm_two_series_scout_dose": "2 volumes.*6 slices.*14 slices|2 volumes.*14 slices.*6 slices",
    "dcm_two_phases_one_series": "2 volumes.*AcquisitionNumber 1.*AcquisitionNumber 2",
    "dcm_truncated_slice": r"IM0006\.dcm is cut short",
    "nii_4d_time_series": "4D.*20",
    "nii_truncated_gz": r"ct\.nii\.gz is cut short",
    "mhd_data_file_missing": r"ct scan\.zraw.*missing",
}
# Every other case must give none.
WARNINGS = {
    "analyze_big_endian": {"orientation_assumed"},
    "dcm_duplicate_slice": {"set_aside"},
    "dcm_ge_tilt_uneven": {"uneven_slices"},
    "dcm_localizer_in_series": {"set_aside"},
    "dcm_missing_slice": {"slices_missing"},
    "dcm_philips_cd_export": {"set_aside"},
    "nii_float_nan": {"missing_values"},
    "png_stack_unpadded": {"orientation_assumed"},
}


@pytest.fixture(scope="module")
def cases(shared):
    listed = json.loads((shared / "scans" / "cases.json").read_text(encoding="utf-8"))
    assert len(listed) == CASE_COUNT
    return [case | {"path": shared / "scans" / case["path"]} for case in listed]


def values_at(scan, points):
    indices = np.linalg.solve(scan.affine, np.c_[np.array(points)[:, :3], np.ones(len(points))].T)[2::-1]
    assert (indices > -0.01).all() and (np.array(scan.voxels.shape) - 0.99 > indices.T).all()
    return map_coordinates(scan.voxels, indices, np.float64, order=1, mode="nearest")


def assert_points_match(scan, case):
    assert values_at(scan, case["points"]) == pytest.approx(np.array(case["points"])[:, 3], abs=case["tolerance"])


@pytest.mark.parametrize("index", range(CASE_COUNT))
def test_case(cases, index, capfd, recwarn, caplog):
    case = cases[index]
    if case["expect"] == "refuse":
        with pytest.raises(ScanError, match=CAUSES[case["id"]]):
            read_scan(case["path"])
    else:
        scan = read_scan(case["path"], **case.get("options", {}))
        assert_points_match(scan, case)
        assert set(codes(scan)) == WARNINGS.get(case["id"], set())
        assert np.isfinite(scan.voxels).all()
        assert scan.files and all(file.is_file() for file in scan.files)
        if "air_points" in case:
            assert (values_at(scan, case["air_points"]) < -900).all()
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list and not caplog.records


def test_the_listed_key_chooses_the_series(cases):
    case = next(case for case in cases if case["id"] == "dcm_two_series_scout_dose")
    with pytest.raises(ScanError) as refusal:
        read_scan(case["path"])
    key = re.search(r"(\S+) \([^)]*14 slices", str(refusal.value))[1]
    assert_points_match(read_scan(case["path"], series=key), case)
