"""What programs hold instead of a path: bytes, open files, lists and nibabel images."""

import io
import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK

from runtime import Scan, ScanError, read_scan
from tests.dicom_series import assert_same_scan, codes, enhanced_of, noise_scan, save_series, series_of
from tests.test_read_choice import refusal
from tests.test_read_volumes import RAS_AFFINE, SCAN, itk_image, save_nifti, save_pngs


def save_one_file(kind, folder):
    path = folder / f"scan.{kind}"
    if kind == "dcm":
        return save_series([enhanced_of(series_of(SCAN))], folder)[0]
    if kind == "zip":
        save_series(series_of(SCAN), folder / "in")
        shutil.make_archive(folder / "scan", "zip", folder / "in")
    elif kind in ("mgz", "mgh", "2.nii"):
        (nibabel.Nifti2Image if kind == "2.nii" else nibabel.MGHImage)(SCAN.voxels.T, RAS_AFFINE).to_filename(path)
    else:
        SimpleITK.WriteImage(itk_image(), path)
    return path


@pytest.mark.parametrize("kind", ["nii", "nii.gz", "2.nii", "nrrd", "mha", "mgz", "mgh", "dcm", "zip"])
def test_content_tells_the_format(tmp_path, kind):
    path = save_one_file(kind, tmp_path).rename(tmp_path / "upload")
    content = path.read_bytes()
    for source in (content, bytearray(content), memoryview(content), io.BytesIO(content), [content]):
        assert_same_scan(scan := read_scan(source), SCAN)
        assert (scan.files, scan.warnings) == ((), ())
    with path.open("rb") as file:
        for source in (file, path):
            assert_same_scan(scan := read_scan(source), SCAN)
            assert scan.files == (path,)
        assert "already read to the end" in refusal(file) and not file.closed
    assert "cut short" in refusal(content[:-150])


def test_a_zip_of_pictures_in_memory(tmp_path):
    (tmp_path / "in").mkdir()
    planes = save_pngs(tmp_path / "in", range(6))
    shutil.make_archive(tmp_path / "a", "zip", tmp_path / "in")
    assert_same_scan(read_scan((tmp_path / "a.zip").read_bytes(), spacing=(1, 1, 1)), Scan(planes, np.eye(4)))


@pytest.mark.parametrize("ending", ["mhd", "nhdr"])
def test_a_header_in_memory_reads_no_file(tmp_path, monkeypatch, ending):
    monkeypatch.chdir(tmp_path)
    assert "is missing" in refusal(save_one_file(ending, tmp_path).read_bytes())


def test_content_that_is_no_scan(tmp_path):
    assert "is empty" in refusal(b"")
    assert "known format" in refusal(b"scan.nii")
    assert "open as text" in refusal(io.StringIO("NRRD0004"))
    assert "single 2D slice" in refusal(save_series(series_of(SCAN), tmp_path)[0].read_bytes())


def test_a_list_means_just_its_files(tmp_path):
    datasets = series_of(SCAN)
    paths = save_series(datasets[:2], tmp_path / "a") + save_series(datasets[2:], tmp_path / "b")
    save_series(series_of(noise_scan(seed=1)), tmp_path / "a", "other")
    for source in (paths[::-1], map(str, paths), paths + paths, [path.read_bytes() for path in paths]):
        assert_same_scan(scan := read_scan(source), SCAN)
        assert not scan.warnings
    scan = read_scan(paths[:4])
    assert_same_scan(scan, Scan(SCAN.voxels[:4], SCAN.affine))
    assert scan.files == tuple(paths[:4])
    assert "gone.dcm does not exist" in refusal([*paths, tmp_path / "gone.dcm"])
    assert "item 5 is named like a slice" in refusal([*(path.read_bytes() for path in paths[:5]), b""])
    assert "none of these 2 is DICOM" in refusal([save_nifti(tmp_path / name) for name in ("a.nii", "b.nii")])


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image, nibabel.Nifti1Pair, nibabel.MGHImage])
def test_a_nibabel_image_is_copied(kind):
    image = kind(SCAN.voxels.copy().T, RAS_AFFINE)
    before, scan = image.header.binaryblock, read_scan(image)
    image.dataobj[:] = 0
    assert_same_scan(scan, SCAN)
    assert image.header.binaryblock == before and not scan.warnings


def test_a_loaded_nibabel_image_reads_as_its_file(tmp_path):
    path = save_nifti(tmp_path / "a.nii", scl_slope=2, scl_inter=-7, xyzt_units=3)
    scan, expected = read_scan(nibabel.load(path)), read_scan(path)
    assert_same_scan(scan, expected)
    assert (scan.voxels.dtype, scan.files, scan.header.fields) == (np.int16, (path,), expected.header.fields)


def test_a_nibabel_images_own_affine_decides():
    image = nibabel.Nifti1Image(SCAN.voxels.T[..., None], np.eye(4))
    image.affine[:] = RAS_AFFINE
    assert_same_scan(scan := read_scan(image), SCAN)
    np.testing.assert_allclose(scan.header.fields.get_best_affine(), RAS_AFFINE, atol=1e-4)
    assert codes(read_scan(nibabel.AnalyzeImage(SCAN.voxels.T, RAS_AFFINE))) == ["orientation_assumed"]
    with pytest.raises(ScanError, match="4D"):
        read_scan(nibabel.Nifti1Image(np.zeros((2, 3, 4, 5), np.uint8), np.eye(4)))
