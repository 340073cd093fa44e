"""The formats other than DICOM, written by other libraries."""

import shutil

import nibabel
import nrrd
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from runtime import Scan, ScanError, read_scan
from tests.dicom_series import assert_same_scan, codes, noise_scan

SCAN = noise_scan()
RAS_AFFINE = np.diag([-1, -1, 1, 1]) @ SCAN.affine


def itk_image(scan=SCAN):
    image = SimpleITK.GetImageFromArray(scan.voxels)
    image.SetSpacing(scan.spacing)
    image.SetOrigin(scan.affine[:3, 3].tolist())
    image.SetDirection((scan.affine[:3, :3] / scan.spacing).ravel().tolist())
    return image


def save_nifti(path, voxels=SCAN.voxels, kind=nibabel.Nifti1Image, **fields):
    image = kind(voxels.T, RAS_AFFINE)
    image.to_filename(path)
    header = kind.header_class(path.read_bytes()[: kind.header_class.sizeof_hdr])
    for field, value in fields.items():
        header[field] = value
    path.write_bytes(header.binaryblock + path.read_bytes()[header.sizeof_hdr :])
    return path


def save_pngs(folder, numbers, prefix="slice_"):
    planes = (SCAN.voxels + 1100).astype(np.uint16)
    for number, plane in zip(numbers, planes, strict=True):
        Image.fromarray(plane).save(folder / f"{prefix}{number}.png")
    return planes


@pytest.mark.parametrize("compressed", [False, True])
@pytest.mark.parametrize("ending", ["nii", "nii.gz", "hdr", "img.gz", "nrrd", "nhdr", "mha", "mhd"])
def test_what_itk_writes_is_read_and_refused_when_cut(tmp_path, ending, compressed):
    folder = tmp_path / "in"
    folder.mkdir()
    path = folder / f"my ct.{ending}"
    SimpleITK.WriteImage(itk_image(), path, compressed)
    scan = read_scan(path)
    assert_same_scan(scan, SCAN)
    assert (scan.voxels.dtype, scan.warnings, set(scan.files)) == (np.int16, (), set(folder.iterdir()))
    assert_same_scan(read_scan(folder), SCAN)
    assert_same_scan(read_scan(shutil.make_archive(tmp_path / "all", "zip", folder)), SCAN)
    data = scan.files[-1]
    data.write_bytes(data.read_bytes()[:-20])
    assert_same_scan(scan, SCAN)
    with pytest.raises(ScanError, match=f"{data.name} is cut short"):
        read_scan(path)


@pytest.mark.parametrize("kind", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_the_nifti_header_is_kept(tmp_path, kind):
    scan = read_scan(save_nifti(tmp_path / "a.nii", kind=kind, qform_code=1, qoffset_x=99))
    assert_same_scan(scan, SCAN)
    assert type(scan.header.fields) is kind.header_class and scan.header.fields["qoffset_x"] == 99


def test_a_large_volume_is_a_writable_array_of_its_own(tmp_path, monkeypatch):
    monkeypatch.setattr("runtime.support.memory._LARGE_BYTES", 1)
    path = save_nifti(tmp_path / "a.nii")
    scan = read_scan(path)
    assert_same_scan(scan, SCAN)
    scan.voxels[:] = 0
    assert_same_scan(read_scan(path), SCAN)


def test_the_qform_serves_without_an_sform(tmp_path):
    assert_same_scan(read_scan(save_nifti(tmp_path / "a.nii", qform_code=1, sform_code=0, srow_x=0)), SCAN)


def test_nifti_without_either_form_warns(tmp_path):
    scan = read_scan(save_nifti(tmp_path / "a.nii", sform_code=0))
    assert scan.spacing == pytest.approx(SCAN.spacing) and "left and right" in scan.warnings[0]


@pytest.mark.parametrize(("slope", "dtype"), [(1, np.int16), (0.5, np.float32), (100, np.float32)])
def test_nifti_scaling_stays_compact(tmp_path, slope, dtype):
    voxels = read_scan(save_nifti(tmp_path / "a.nii", scl_slope=slope, scl_inter=-7)).voxels
    assert voxels.dtype == dtype
    np.testing.assert_array_equal(voxels, SCAN.voxels * float(slope) - 7)


@pytest.mark.parametrize("lowest", [-1024, -120, 5])
def test_missing_values_become_the_lowest_with_no_guess_at_air(tmp_path, lowest):
    voxels = np.full((2, 3, 4), lowest, np.float32)
    voxels[1, 2, :3] = np.nan, np.inf, -np.inf
    scan = read_scan(save_nifti(tmp_path / "a.nii", voxels))
    np.testing.assert_array_equal(scan.voxels, np.where(np.isfinite(voxels), voxels, min(lowest, 0)))
    assert codes(scan) == ["missing_values"]
    with pytest.raises(ScanError, match="holds no values"):
        read_scan(save_nifti(tmp_path / "a.nii", voxels * np.nan))


def test_missing_values_are_air_where_the_source_says_that_it_is_ct():
    image = itk_image(Scan(np.array([[[np.nan, 40]], [[np.inf, 50]]]), np.eye(4)))
    image.SetMetaData("0008|0060", "CT")
    scan = read_scan(image)
    assert scan.voxels.ravel().tolist() == [-1000, 40, -1000, 50] and codes(scan) == ["missing_values"]


@pytest.mark.parametrize(
    "fields",
    [
        {"dim": [4, 11, 9, 6, 0, 0, 0, 0]},
        {"dim": [5, 11, 9, 6, 1, 0, 1, 1]},
        {"scl_slope": 1, "scl_inter": np.nan},
        {"qform_code": 1, "srow_x": 0, "srow_y": 0, "srow_z": 0},
        {"qform_code": 1, "srow_y": np.nan},
        {"pixdim": 1},
    ],
)
def test_a_flaw_that_leaves_no_doubt_is_read_and_not_handed_on(tmp_path, fields):
    scan = read_scan(save_nifti(tmp_path / "a.nii", **fields))
    assert_same_scan(scan, SCAN)
    assert not scan.warnings
    np.testing.assert_allclose(scan.header.fields.get_best_affine(), RAS_AFFINE, atol=1e-4)


@pytest.mark.parametrize("qform_code", [0, 1])
def test_two_voxel_sizes_are_refused_with_both(tmp_path, qform_code):
    identity = dict(zip(("srow_x", "srow_y", "srow_z"), np.eye(4), strict=False))
    with pytest.raises(ScanError, match=r"1 x 1 x 1 in its sform and 0\.5 x 0\.9 x 2\.5"):
        read_scan(save_nifti(tmp_path / "a.nii", qform_code=qform_code, **identity))


@pytest.mark.parametrize("stated", [2, 2.5], ids=["across the slices", "along the table"])
def test_a_sheared_sform_agrees_with_either_slice_distance(tmp_path, stated):
    rows = {"srow_x": (1, 0, 0, 0), "srow_y": (0, 1, 1.5, 0), "srow_z": (0, 0, 2, 0)}
    path = save_nifti(tmp_path / "a.nii", qform_code=1, pixdim=[1, 1, 1, stated, 1, 1, 1, 1], **rows)
    assert read_scan(path).spacing == (1, 1, 2.5)


@pytest.mark.parametrize("ending", ["mgz", "mgh"])
@pytest.mark.parametrize("dtype", [np.uint8, np.int16, np.int32, np.float32])
def test_what_freesurfer_stores_is_read(tmp_path, ending, dtype):
    path, voxels = tmp_path / f"a.{ending}", SCAN.voxels.astype(dtype)
    nibabel.MGHImage(voxels.T, RAS_AFFINE).to_filename(path)
    assert_same_scan(read_scan(path), Scan(voxels, SCAN.affine))
    path.write_bytes(path.read_bytes()[:-120])
    with pytest.raises(ScanError, match="cut short"):
        read_scan(path)


def test_mgh_without_geometry_or_with_several_volumes_is_refused(tmp_path):
    whole = nibabel.MGHImage(SCAN.voxels.T, RAS_AFFINE).to_bytes()
    with pytest.raises(ScanError, match="no voxel size"):
        read_scan(whole[:28] + bytes(2) + whole[30:])
    with pytest.raises(ScanError, match="4D"):
        read_scan(nibabel.MGHImage(np.zeros((2, 3, 4, 5), np.uint8), RAS_AFFINE).to_bytes())


@pytest.mark.parametrize(
    ("fields", "cause"),
    [
        ({"dim": [2, 11, 9, 1, 1, 1, 1, 1]}, "2D"),
        ({"dim": [4, 11, 9, 3, 2, 1, 1, 1]}, "4D"),
        ({"dim": [3, 30000, 30000, 30000, 1, 1, 1, 1]}, "limit"),
        ({"dim": [3, 1500, 1500, 1500, 1, 1, 1, 1]}, "cut short"),
        ({"datatype": 128}, "RGB"),
        ({"datatype": 77}, "unknown voxel type"),
        ({"sform_code": 0, "pixdim": 0}, "voxel size"),
        ({"srow_x": 0}, "do not span a volume"),
    ],
)
def test_bad_nifti_headers_are_refused(tmp_path, fields, cause):
    with pytest.raises(ScanError, match=cause):
        read_scan(save_nifti(tmp_path / "a.nii", **fields))


def test_a_wrong_gzip_checksum_is_refused(tmp_path):
    path = tmp_path / "a.nii.gz"
    SimpleITK.WriteImage(itk_image(noise_scan((20, 30, 40))), path)
    path.write_bytes(path.read_bytes()[:-8] + bytes(4) + path.read_bytes()[-4:])
    with pytest.raises(ScanError, match="CRC"):
        read_scan(path)


@pytest.mark.parametrize("encoding", ["raw", "gzip", "bzip2", "ascii"])
def test_nrrd_in_ras_centimetres_with_a_leading_list_axis(tmp_path, encoding):
    header = {
        "encoding": encoding,
        "space": "RAS",
        "kinds": ["list", "domain", "domain", "domain"],
        "space units": ["cm"] * 3,
        "space directions": np.r_[np.full((1, 3), np.nan), RAS_AFFINE[:3, :3].T / 10],
        "space origin": RAS_AFFINE[:3, 3] / 10,
    }
    nrrd.write(str(tmp_path / "a.nrrd"), SCAN.voxels.T[None].astype(">i2"), header)
    assert_same_scan(read_scan(tmp_path / "a.nrrd"), SCAN)


def test_nrrd_without_orientation_warns_and_without_spacing_is_refused(tmp_path):
    path = str(tmp_path / "a.nrrd")
    nrrd.write(path, SCAN.voxels.T, {"spacings": [1, 2, 3]})
    scan = read_scan(path)
    assert scan.spacing == (1, 2, 3) and "left and right" in scan.warnings[0]
    nrrd.write(path, SCAN.voxels.T)
    with pytest.raises(ScanError, match="no voxel size"):
        read_scan(path)


@pytest.mark.parametrize("ending", ["nii", "nrrd", "mha"])
@pytest.mark.parametrize(
    "image",
    [
        SimpleITK.Image([4, 5], SimpleITK.sitkUInt8),
        SimpleITK.Image([4, 5, 6, 2], SimpleITK.sitkUInt8),
        SimpleITK.Image([4, 5], SimpleITK.sitkVectorUInt8, 3),
        SimpleITK.Image([4, 5, 6], SimpleITK.sitkVectorUInt8, 3),
    ],
)
def test_flat_colour_and_4d_images_are_refused(tmp_path, ending, image):
    SimpleITK.WriteImage(image, tmp_path / f"a.{ending}")
    for source in (image, tmp_path / f"a.{ending}"):
        with pytest.raises(ScanError, match=r"[245]D|voxel"):
            read_scan(source)


def test_a_data_file_may_not_lie_outside_the_folder(tmp_path):
    SimpleITK.WriteImage(itk_image(), tmp_path / "a.mhd")
    (tmp_path / "in").mkdir()
    for name in ("../a.raw", str(tmp_path / "a.raw")):
        (tmp_path / "in" / "a.mhd").write_text((tmp_path / "a.mhd").read_text().replace("a.raw", name))
        with pytest.raises(ScanError, match="outside its own folder"):
            read_scan(tmp_path / "in" / "a.mhd")


def test_objects_in_memory():
    image = itk_image()
    image.SetMetaData("0008|0060", "MR")
    scan = read_scan(image)
    assert_same_scan(scan, SCAN)
    assert scan.modality == "MR" and read_scan(SCAN) is SCAN
    for source in (SCAN.voxels, None, [], {"a.nii": 1}, ["a.nii", 1]):
        with pytest.raises(ScanError, match=r"Scan\(voxels, affine\)"):
            read_scan(source)


def test_a_png_stack_is_in_numeric_order(tmp_path):
    planes = save_pngs(tmp_path, range(7, 13))
    Image.new("RGB", (3, 3), "red").save(tmp_path / "preview.png")
    assert_same_scan(read_scan(tmp_path, spacing=(0.5, 1, 2)), Scan(planes, np.diag([0.5, 1, 2, 1])))
    for spacing in (None, (1, 1), (1, 0, 1), "abc"):
        with pytest.raises(ScanError, match="spacing"):
            read_scan(tmp_path, spacing=spacing)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: (folder / "slice_3.png").unlink(), "missing"),
        (lambda folder: save_pngs(folder, range(6), "mask_"), "one run"),
        (lambda folder: Image.new("L", (3, 3)).save(folder / "slice_3.png"), "differs"),
        (lambda folder: Image.new("RGB", (11, 9), "red").save(folder / "slice_3.png"), "colour"),
    ],
)
def test_spoilt_png_stacks_are_refused(tmp_path, spoil, cause):
    save_pngs(tmp_path, range(6))
    spoil(tmp_path)
    with pytest.raises(ScanError, match=cause):
        read_scan(tmp_path, spacing=(1, 1, 1))


@pytest.mark.parametrize("option", [{"series": "1"}, {"spacing": (1, 1, 1)}])
def test_options_that_do_not_apply_are_refused(tmp_path, option):
    for source in (SCAN, itk_image(), save_nifti(tmp_path / "a.nii"), tmp_path):
        with pytest.raises(ScanError, match="does not apply"):
            read_scan(source, **option)


def test_paths_that_are_not_one_scan(tmp_path):
    with pytest.raises(ScanError, match="holds no scan"):
        read_scan(tmp_path)
    (tmp_path / "a.nii").touch()
    (tmp_path / "b.txt").write_text("notes")
    save_nifti(tmp_path / "c.nii")
    for name, cause in {"a.nii": "empty", "b.txt": "known format", "d": "does not exist", "": "a.nii, c.nii"}.items():
        with pytest.raises(ScanError, match=cause):
            read_scan(tmp_path / name)
