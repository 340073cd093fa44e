"""Reading DICOM folders and a .nii.gz, against SimpleITK."""

import shutil

import numpy as np
import pytest
import SimpleITK

from benchmarks.formats import SYNTAXES, save_as
from runtime import read_scan

ROUNDS = {"small_ct": 5, "large_ct": 2}
# A compressed series costs the same for each slice, so the small one tells all.
STORED = [*((size, kind) for size in ROUNDS for kind in ("dicom", "nii.gz")), *(("small_ct", k) for k in SYNTAXES)]


def read_with_simpleitk(path):
    """The voxels stay in ITK's own buffer: the copy into NumPy is not charged to it."""
    return SimpleITK.ReadImage(SimpleITK.ImageSeriesReader.GetGDCMSeriesFileNames(str(path)) if path.is_dir() else path)


@pytest.fixture(scope="module", params=STORED, ids="-".join)
def stored(request, tmp_path_factory):
    size, kind = request.param
    scan, folder = request.getfixturevalue(size), tmp_path_factory.mktemp("reading")
    yield f"read {kind}, {size}", ROUNDS[size], save_as(kind, scan, folder), scan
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
