"""Masks, probabilities and masked images, read back by nibabel and SimpleITK."""

import gzip
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import SimpleITK
from scipy.spatial.transform import Rotation

from runtime import Caveat, OutputError, Scan, read_scan
from tests.many_labels import labelled_result
from tests.phantoms import ORIENTATIONS, phantom, restored_scan, threshold_result

FLIP_XY = np.diag([-1, -1, 1, 1])
ITK_READERS = {".nrrd": "NrrdImageIO", ".mha": "MetaImageIO"}
ENDINGS = [".nii.gz", ".nii", ".nrrd", ".mha", ".mgz", ".mgh"]


def oblique(shear=0.0):
    scan, turn = phantom(), np.eye(4)
    turn[:3, :3] = Rotation.from_euler("xyz", (12, -25, 7), degrees=True).as_matrix()
    affine = scan.affine.copy()
    affine[1, 2] = shear
    return Scan(scan.voxels, turn @ affine)


def itk_affine(image):
    affine = np.eye(4)
    affine[:3, :3] = np.reshape(image.GetDirection(), (3, 3)) * image.GetSpacing()
    affine[:3, 3] = image.GetOrigin()
    return affine


def read_back(path):
    """The voxels, with any channels first, and the LPS affine."""
    if reader := ITK_READERS.get(path.suffix.lower()):
        image = SimpleITK.ReadImage(path, imageIO=reader)
        voxels = SimpleITK.GetArrayFromImage(image)
        return np.moveaxis(voxels, -1, 0) if voxels.ndim == 4 else voxels, itk_affine(image)
    stored = path.read_bytes()
    if path.suffix.lower() in (".mgz", ".mgh"):
        image = nibabel.MGHImage.from_bytes(gzip.decompress(stored) if path.suffix.lower() == ".mgz" else stored)
        voxels = np.asanyarray(image.dataobj).T
        return voxels.astype(voxels.dtype.newbyteorder("=")), FLIP_XY @ image.affine
    image = nibabel.Nifti1Image.from_bytes(gzip.decompress(stored) if path.suffix.lower() == ".gz" else stored)
    return np.asanyarray(image.dataobj).T, FLIP_XY @ image.affine


@pytest.mark.parametrize("ending", ENDINGS)
def test_every_storage_order_keeps_its_mask_and_affine(tmp_path, ending):
    upright = oblique()
    for order, flips in ORIENTATIONS:
        scan = restored_scan(upright, order, flips)
        threshold_result(scan).save(tmp_path / f"mask{ending}")
        mask, affine = read_back(tmp_path / f"mask{ending}")
        np.testing.assert_array_equal(mask, (scan.voxels > 50).astype(np.uint8), strict=True)
        np.testing.assert_allclose(affine, scan.affine, atol=1e-4)


@pytest.mark.parametrize("ending", ENDINGS)
def test_shear_is_stored_under_any_name(tmp_path, ending):
    scan, path = oblique(shear=0.8), tmp_path / f"Ärztin 患者.V2{ending.upper()}"
    threshold_result(scan).save(path)
    assert list(tmp_path.iterdir()) == [path]
    np.testing.assert_allclose(read_back(path)[1], scan.affine, atol=1e-5)


@pytest.mark.parametrize(("shear", "code"), [(0, 1), (0.8, 0)])
def test_a_qform_is_given_only_where_it_is_true(tmp_path, shear, code):
    scan = oblique(shear)
    threshold_result(scan).save(tmp_path / "mask.nii")
    header = nibabel.load(tmp_path / "mask.nii").header
    assert header["qform_code"] == code
    assert np.allclose(FLIP_XY @ header.get_qform(), scan.affine, atol=1e-4) == bool(code)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize("sform", [oblique().affine.round(3), oblique(0.8).affine], ids=["rounded", "sheared"])
def test_a_nifti_keeps_both_forms_and_loses_its_text(tmp_path, kind, byte_order, sform):
    voxels = phantom().voxels
    source = kind(voxels.T // 2, None, kind.header_class(endianness=byte_order))
    source.header.set_qform(phantom().affine, "scanner")
    source.header.set_sform(sform, "aligned")
    source.header.set_xyzt_units("mm", "msec")
    source.header.set_slope_inter(2, 1)
    source.header.extensions.append(nibabel.nifti1.Nifti1Extension("comment", b"Doe^Jane"))
    for field in {"descrip", "aux_file", "db_name", "intent_name"} & set(source.header):
        source.header[field] = b"Doe^Jane"
    source.to_filename(tmp_path / "scan.nii")

    threshold_result(read_scan(tmp_path / "scan.nii")).save(tmp_path / "mask.nii")

    before, after = nibabel.load(tmp_path / "scan.nii"), nibabel.load(tmp_path / "mask.nii")
    assert type(after) is kind
    np.testing.assert_array_equal(after.get_fdata().T, voxels > 50)
    np.testing.assert_array_equal(after.get_qform(), before.get_qform())
    np.testing.assert_array_equal(after.get_sform(), before.get_sform())
    for field in ("qform_code", "sform_code", "pixdim", "xyzt_units"):
        np.testing.assert_array_equal(after.header[field], before.header[field])
    assert b"Doe" not in (tmp_path / "mask.nii").read_bytes()


def test_an_axis_too_long_for_nifti1_makes_a_nifti2(tmp_path):
    result = threshold_result(phantom())
    voxels = np.ones((1, 2, 40_000), np.uint8)
    replace(result, scan=Scan(voxels, np.eye(4)), mask=voxels).save(tmp_path / "mask.nii")
    image = nibabel.load(tmp_path / "mask.nii")
    assert (type(image), image.shape) == (nibabel.Nifti2Image, (40_000, 2, 1))


@pytest.mark.parametrize("ending", ENDINGS)
def test_probabilities_of_one_label_and_of_several(tmp_path, ending):
    result, path = threshold_result(oblique(), {"probabilities": True}), tmp_path / f"p{ending}"
    result.save_probabilities(path)
    np.testing.assert_array_equal(read_back(path)[0], result.probabilities[0], strict=True)

    several = np.concatenate([result.probabilities, result.probabilities / 2, result.probabilities / 4])
    replace(result, probabilities=several).save_probabilities(path)
    values, affine = read_back(path)
    np.testing.assert_array_equal(values, several, strict=True)
    np.testing.assert_allclose(affine, result.scan.affine, atol=1e-4)


def test_probabilities_must_have_been_asked_for(tmp_path):
    with pytest.raises(OutputError, match="probabilities=True"):
        threshold_result(phantom()).save_probabilities(tmp_path / "p.nii")


@pytest.mark.parametrize("ending", ENDINGS)
@pytest.mark.parametrize(
    ("modality", "dtype", "outside"),
    [("CT", "i2", -1024), ("CT", "i8", -1024), ("CT", "f8", -1024), ("CT", "u2", 0), ("MR", "f4", 0), ("MR", "i1", 0)],
)
def test_the_masked_image_keeps_only_the_organ(tmp_path, ending, modality, dtype, outside):
    upright = phantom()
    voxels = (upright.voxels + np.random.default_rng(0).integers(1, 20, upright.voxels.shape)).astype(dtype)
    threshold_result(Scan(voxels, upright.affine, modality)).save_masked(tmp_path / f"masked{ending}")
    expected = np.where(upright.voxels > 0, voxels, outside).astype(dtype)
    # MGH has only four types.
    np.testing.assert_array_equal(read_back(tmp_path / f"masked{ending}")[0], expected, strict=".mg" not in ending)


@pytest.mark.parametrize("ending", [*ENDINGS, ".seg.nrrd"])
def test_a_marked_mask_is_read_back_as_it_was(tmp_path, ending):
    scan, path = oblique(), tmp_path / f"mask{ending}"
    result = labelled_result(scan, scan.voxels, {100: "Läsion: a\\b\n\n肝"})
    replace(result, reasons=(Caveat("implausible_volume", "odd"),)).save(path)
    ours = read_scan(path)
    for mask, affine in (read_back(path), (ours.voxels, ours.affine)):
        np.testing.assert_array_equal(mask, scan.voxels)
        np.testing.assert_allclose(affine, scan.affine, atol=1e-4)


def test_a_simpleitk_image_has_the_scans_geometry():
    scan = restored_scan(oblique(shear=0.8), (2, 0, 1), (True, False, False))
    image = threshold_result(scan).to_simpleitk()
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(image), scan.voxels > 50)
    np.testing.assert_allclose(itk_affine(image), scan.affine, atol=1e-12)
