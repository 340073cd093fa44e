"""Which volume a folder, a zip or a named file means."""

import copy
import re
import shutil

import numpy as np
import pytest
from pydicom import uid

from runtime import Scan, ScanError, read_scan
from tests.dicom_series import assert_same_scan, enhanced_of, noise_scan, save_series, series_of

FIRST, SECOND = noise_scan(seed=1), noise_scan(seed=2)
ONE_SERIES = {"SeriesInstanceUID": "1.2.3.4"}


def refusal(source, **options):
    with pytest.raises(ScanError) as caught:
        read_scan(source, **options)
    return str(caught.value)


def keys(source):
    return re.findall(r"([0-9a-f]{6}(?:-\d+)?) \(", refusal(source))


def assert_offers(source, *expected):
    for key, scan in zip(keys(source), expected, strict=True):
        assert_same_scan(read_scan(source, series=key), scan)


def test_two_series_are_listed_without_the_patient(tmp_path):
    save_series(series_of(FIRST, **ONE_SERIES, SeriesDescription="Portal"), tmp_path / "in", "A")
    save_series(series_of(SECOND, SeriesNumber=10, PatientID="MRN-5"), tmp_path / "in", "B")
    message = refusal(tmp_path / "in")
    assert "patient 1, series 2, CT, 'Portal', 6 slices of 11x9" in message
    assert not re.search("Quill|MRN|19510203", message)
    assert_offers(tmp_path / "in", FIRST, SECOND)
    assert keys(shutil.make_archive(tmp_path / "export", "zip", tmp_path / "in")) == keys(tmp_path / "in")
    assert_same_scan(read_scan(tmp_path / "export.zip", series="1.2.3.4"), FIRST)
    assert_same_scan(read_scan(tmp_path / "in", series=10), SECOND)
    assert "matches the series '7'" in refusal(tmp_path / "in", series="7")


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ({"AcquisitionNumber": 9}, {"AcquisitionNumber": 10}),
        ({"EchoTime": 2.3}, {"EchoTime": 4.6}),
        ({"ImageType": ["ORIGINAL", "M"]}, {"ImageType": ["ORIGINAL", "P"]}),
        ({"InstanceNumber": 1}, {"InstanceNumber": 2}),
    ],
)
def test_phases_of_one_series_are_chosen_by_key(first, second):
    datasets = series_of(SECOND, **ONE_SERIES, **second) + series_of(FIRST, **ONE_SERIES, **first)
    assert_offers(datasets, FIRST, SECOND)
    assert "2 volumes" in refusal(datasets, series="2")


def test_two_volumes_in_one_enhanced_instance():
    assert_offers(enhanced_of(series_of(FIRST) + series_of(SECOND)), FIRST, SECOND)


@pytest.mark.parametrize("shift", [0.3, 0.5, 2])
def test_phases_that_only_overlap_are_not_merged(shift):
    moved = Scan(SECOND.voxels, SECOND.affine @ (np.eye(4) + np.outer((0, 0, shift, 0), (0, 0, 0, 1))))
    datasets = series_of(FIRST, **ONE_SERIES, AcquisitionNumber=1) + series_of(moved, **ONE_SERIES, AcquisitionNumber=2)
    assert_offers(datasets, FIRST, moved)


@pytest.mark.parametrize(("modality", "numbers"), [("CT", (1, 1, 2, 2, 3, 3)), ("MR", (1, 2, 1, 2, 1, 2))])
def test_acquisitions_that_make_up_one_volume_stay_together(modality, numbers):
    datasets = series_of(FIRST, Modality=modality)
    for dataset, number in zip(datasets, numbers, strict=True):
        dataset.AcquisitionNumber = number
    assert_same_scan(read_scan(datasets), FIRST)


def test_phases_that_nothing_tells_apart_are_refused():
    tags = ONE_SERIES | {"SOPInstanceUID": "1.2.3", "FrameOfReferenceUID": "1.2.5"}
    assert "no tag tells them apart" in refusal(series_of(FIRST, **tags) + series_of(SECOND, **tags))


def test_series_with_blank_uids_stay_apart():
    first, second = (series_of(scan, SeriesInstanceUID="", SeriesNumber=None) for scan in (FIRST, SECOND))
    assert len(keys(first + second)) == 2


def test_scouts_reports_and_duplicates_are_set_aside(tmp_path):
    datasets = series_of(FIRST)
    twin = copy.deepcopy(datasets[2])
    twin.SOPInstanceUID = uid.generate_uid()
    report = series_of(SECOND, SOPClassUID=uid.XRayRadiationDoseSRStorage)[0]
    del report.PixelData
    scouts = series_of(SECOND, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])
    scouts += series_of(SECOND, SeriesDescription="3-plane localizer")
    save_series([*datasets, twin, report, *scouts], tmp_path)
    (tmp_path / "README.txt").write_text("exported")
    scan = read_scan(tmp_path)
    assert_same_scan(scan, FIRST)
    assert scan.warnings == ("set aside: a scout (6x)", "set aside: a duplicate (1x)")


def test_damage_in_another_series_does_not_stop_this_one(tmp_path):
    save_series(series_of(FIRST), tmp_path, "A")
    damaged = save_series(series_of(SECOND, SeriesNumber=3), tmp_path, "B")[0]
    damaged.write_bytes(damaged.read_bytes()[: -SECOND.voxels[0].nbytes - 40])
    scan = read_scan(tmp_path, series="2")
    assert_same_scan(scan, FIRST)
    assert scan.warnings == ("set aside: a damaged file from outside this volume (1x)",)
    assert "B0.dcm is cut short" in refusal(tmp_path, series="3")


def test_a_named_slice_means_the_volume_that_it_is_part_of(tmp_path):
    save_series(series_of(FIRST, **ONE_SERIES, AcquisitionNumber=1), tmp_path, "A")
    paths = save_series(series_of(SECOND, **ONE_SERIES, AcquisitionNumber=2), tmp_path, "B")
    scan = read_scan(paths[3])
    assert_same_scan(scan, SECOND)
    assert "whole volume" in scan.warnings[0]


def test_a_named_dicomdir_means_its_folder(tmp_path):
    save_series(series_of(FIRST), tmp_path / "series")
    (tmp_path / "DICOMDIR").touch()
    assert_same_scan(read_scan(tmp_path / "DICOMDIR"), FIRST)


def test_a_named_enhanced_file_means_itself(tmp_path):
    paths = save_series([enhanced_of(series_of(scan, **ONE_SERIES)) for scan in (FIRST, SECOND)], tmp_path)
    scan = read_scan(paths[1])
    assert_same_scan(scan, SECOND)
    assert scan.files == (paths[1],)
