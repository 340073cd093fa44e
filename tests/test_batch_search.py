"""Every scan under a folder is found, once."""

import copy
import os
import shutil
import zipfile

import pytest
import SimpleITK
from pydicom.uid import generate_uid

from runtime import ScanError
from runtime.batch.find.folders import find_scans
from runtime.batch.find.read import read_found
from tests.archives import numbered_scan, save_nifti
from tests.dicom_series import assert_same_scan, enhanced_of, noise_scan, save_series, series_of


def search(folder):
    return find_scans(folder, ignore=lambda _: False)


def names(found, folder):
    return [scan.path.relative_to(folder).as_posix() for scan in found]


def contents(found):
    return sorted(read_found(scan).voxels.tobytes() for scan in found)


def test_a_header_and_its_data_file_are_one_scan(tmp_path):
    scan = numbered_scan(0)
    for name in ("a.mhd", "b.nhdr", "c.mha", "d.nrrd", "e.mhd"):
        SimpleITK.WriteImage(SimpleITK.GetImageFromArray(scan.voxels), tmp_path / name)
    (tmp_path / "e.raw").rename(tmp_path / "voxels.img")
    (tmp_path / "e.mhd").write_text((tmp_path / "e.mhd").read_text().replace("e.raw", "voxels.img"))
    save_nifti(scan, tmp_path / "f.hdr")
    save_nifti(scan, tmp_path / ".hidden" / "g.nii")
    (tmp_path / "notes.txt").write_text("no scan")
    (tmp_path / "loop").symlink_to(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    found = search(tmp_path)
    assert names(found, tmp_path) == ["a.mhd", "b.nhdr", "c.mha", "d.nrrd", "e.mhd", "f.hdr"]
    assert contents(found) == [scan.voxels.tobytes()] * 6
    assert {"a.raw", "b.raw", "voxels.img", "f.img"} < {path.name for one in found for path in one.on_disk}


@pytest.mark.parametrize("zipped", [False, True])
def test_each_volume_of_a_mixed_folder_is_found(tmp_path, zipped):
    scans, folder = [noise_scan(seed=seed) for seed in range(5)], tmp_path / "export"
    first = series_of(scans[0], AcquisitionNumber=1)
    second_phase = series_of(scans[1], AcquisitionNumber=2, SeriesInstanceUID=first[0].SeriesInstanceUID)
    save_series([*first, *second_phase, *series_of(scans[2]), enhanced_of(series_of(scans[3]))], folder)
    save_series(series_of(scans[0], ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"]), folder, "scout")
    save_nifti(scans[4], folder / "converted.nii.gz")
    if zipped:
        shutil.make_archive(folder, "zip", folder)
        shutil.rmtree(folder)
    found = search(tmp_path)
    assert ["a scout" in scan.skipped for scan in found if scan.skipped] == [True]
    assert contents(scan for scan in found if not scan.skipped) == sorted(scan.voxels.tobytes() for scan in scans)


def test_parts_of_a_series_are_joined_and_copies_are_not(tmp_path):
    scan = noise_scan()
    series = series_of(scan)
    renamed = copy.deepcopy(series)
    for dataset in renamed:
        dataset.SOPInstanceUID = generate_uid()
    for export, datasets in (("a", series), ("b", series), ("c", renamed)):
        save_series(datasets[:3], tmp_path / export / "disc1")
        save_series(datasets[2:], tmp_path / export / "disc2" / "deeper")
    found = search(tmp_path)
    assert names(found, tmp_path) == ["a", "b", "c"]
    for one in found:
        assert_same_scan(read_found(one), scan)


@pytest.mark.parametrize("kept_bytes", [0, 140, 500, -10])
def test_a_cut_off_end_slice_fails_its_series_once(tmp_path, kept_bytes):
    last = save_series(series_of(noise_scan()), tmp_path)[-1]
    last.write_bytes(last.read_bytes()[:kept_bytes])
    [found] = search(tmp_path)
    with pytest.raises(ScanError, match=last.name):
        read_found(found)


def test_what_may_be_a_scan_is_never_passed_over(tmp_path):
    for name in ("cut.zip", "orphan.img", "junk.dcm", "junk.mhd"):
        (tmp_path / name).write_text("junk")
    (tmp_path / "gone.nii").symlink_to("nowhere")
    (tmp_path / "stub").write_bytes(bytes(128) + b"DICM")
    with zipfile.ZipFile(tmp_path / "outer.zip", "w") as archive:
        archive.writestr("inner.zip", "junk")
    found = search(tmp_path)
    expected = ["cut.zip", "gone.nii", "junk.dcm", "junk.mhd", "orphan.img", "outer.zip/inner.zip", "stub"]
    assert names(found, tmp_path) == expected
    for scan in found:
        assert not scan.skipped
        with pytest.raises(ScanError, match=scan.path.name):
            read_found(scan)


def test_a_series_that_changed_after_the_search_is_refused_without_its_tags(tmp_path):
    save_series(series_of(noise_scan()), tmp_path)
    [found] = search(tmp_path)
    save_series(series_of(noise_scan(), SeriesDescription="Quill"), tmp_path)
    with pytest.raises(ScanError, match="no longer holds") as refusal:
        read_found(found)
    assert "Quill" not in str(refusal.value)
