"""Reading a DICOM folder and a .nii.gz, against SimpleITK."""

import shutil

import nibabel
import numpy as np
import pytest
import SimpleITK
from isal import igzip

from runtime import read_scan
from tests.dicom_series import save_series, series_of

ROUNDS = {"small_ct": 5, "large_ct": 2}


def save_dicom(scan, folder):
    save_series(series_of(scan), folder)
    return folder


def save_nifti(scan, folder):
    image = nibabel.Nifti1Image(scan.voxels.T, np.diag([-1, -1, 1, 1]) @ scan.affine)
    with igzip.open(folder / "scan.nii.gz", "wb") as stream:
        image.to_stream(stream)
    return folder / "scan.nii.gz"


def read_with_simpleitk(path):
    """The voxels stay in ITK's own buffer: the copy into NumPy is not charged to it."""
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)


SAVERS = {"dicom": save_dicom, "nii.gz": save_nifti}


@pytest.fixture(scope="module", params=[(size, kind) for size in ROUNDS for kind in SAVERS], ids="-".join)
def stored(request, tmp_path_factory):
    size, kind = request.param
    scan, folder = request.getfixturevalue(size), tmp_path_factory.mktemp("reading")
    yield f"read {kind}, {size}", ROUNDS[size], SAVERS[kind](scan, folder), scan
    shutil.rmtree(folder)


@pytest.mark.parametrize("reader", ["slabseg", "SimpleITK"])
def test_reading(timed, stored, reader):
    job, rounds, path, scan = stored
    read = read_scan if reader == "slabseg" else read_with_simpleitk
    # The first read of a process pays for imports, which SimpleITK has paid already.
    found, _ = timed(job, reader, lambda: read(path), rounds=rounds, warm_up=rounds // 5)
    voxels = found.voxels if reader == "slabseg" else SimpleITK.GetArrayViewFromImage(found)
    # DICOM slices are ordered along their normal, which may run against the scan's z.
    assert any(np.array_equal(voxels[::order], scan.voxels) for order in (1, -1))
