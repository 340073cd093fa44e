"""Each output, for a liver-sized organ in a large and a small CT."""

from dataclasses import replace

import numpy as np
import pytest
from pydicom.uid import CTImageStorage, generate_uid

from runtime.pipeline.clean_up import clean_up
from runtime.scan.headers import DicomFrame, DicomHeader
from runtime.writers.dicom.tags import tags
from tests.phantoms import phantom, threshold_result

LIVER_RADII_MM = (95, 70, 75)
OUTPUTS = [
    ("save", "mask.nii.gz"),
    ("save", "mask.nii"),
    ("save", "mask.nrrd"),
    ("save", "mask.mha"),
    ("save_probabilities", "probabilities.nii.gz"),
    ("save_masked", "masked.nii.gz"),
    ("save_dicom_seg", "seg.dcm"),
    ("save_rtstruct", "rtstruct.dcm"),
    ("save_mesh", "mesh.stl"),
    ("save_report", "report.json"),
    ("save_preview", "preview.png"),
]


def as_series(scan):
    shared = {"SOPClassUID": CTImageStorage, "StudyInstanceUID": generate_uid(), "SeriesInstanceUID": generate_uid()}
    frames = tuple(
        DicomFrame(tags(SOPInstanceUID=generate_uid(), **shared), None, scan.affine[:3] @ (0, 0, z, 1))
        for z in range(len(scan.voxels))
    )
    return replace(scan, modality="CT", header=DicomHeader(frames, resampled=False))


def liver_probabilities(scan):
    """An ellipsoid of about two litres, with a lumpy surface and a vessel through it."""
    axes = zip(scan.voxels.shape[::-1], scan.spacing, LIVER_RADII_MM, strict=True)
    x, y, z = (np.float32((np.arange(size) - size / 2) * mm / radius) for size, mm, radius in axes)
    x, y = x[None, :], y[:, None]
    probabilities = np.zeros((1, *scan.voxels.shape), np.float32)
    for index in np.flatnonzero(np.abs(z) < 1.2):
        depth = 1 - x**2 - y**2 - z[index] ** 2 + 0.1 * np.sin(9 * x) * np.sin(8 * y + 7 * z[index])
        vessel = (x - 0.3 * z[index]) ** 2 + y**2 < 0.005
        probabilities[0, index] = np.where(vessel | (depth < -0.4), 0, 0.5 + np.tanh(10 * depth) / 2)
    return probabilities


@pytest.fixture(scope="module", params=["large_ct", "small_ct"])
def result(request):
    scan = as_series(request.getfixturevalue(request.param))
    probabilities, template = liver_probabilities(scan), threshold_result(phantom(), labels=("liver",))
    mask = (probabilities[0] > 0.5).view(np.uint8)
    organs = clean_up(mask, template.models[0].spec, scan.voxel_ml)
    return replace(template, scan=scan, mask=mask, organs=organs, slices=range(len(mask)), probabilities=probabilities)


@pytest.mark.parametrize(("method", "name"), OUTPUTS, ids=[name for _, name in OUTPUTS])
def test_write(timed, result, tmp_path, method, name):
    job = "write " + "x".join(map(str, result.mask.shape[::-1]))
    path = tmp_path / name
    timed(job, name, lambda: getattr(result, method)(path), rounds=2)
    assert path.stat().st_size > 100
    path.unlink()
