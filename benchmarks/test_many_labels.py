"""Measurements and outputs with 117 labels at 512x512x600, and our SEG writer against highdicom's."""

import gc
import time
from dataclasses import replace
from pathlib import Path

import highdicom
import numpy as np
import pytest
import trimesh
from pydicom import dcmread
from pydicom.sr.codedict import codes

from benchmarks import scans
from runtime.pipeline.clean_up import clean_up
from runtime.scan.headers import DicomFrame, DicomHeader
from tests.conftest import shared  # noqa: F401
from tests.dicom_series import series_of
from tests.many_labels import example_with_117_labels, labelled_result

SHAPE, JOB = (600, 512, 512), "117 labels at 512x512x600"
MAX_ADDED_MB = 500
# A kind, its file, and the seconds of one core that it may take.
OUTPUTS = [
    ("dicom_seg", "seg.dcm", 5),
    ("rtstruct", "rtstruct.dcm", 5),
    ("dicom_sr", "sr.dcm", 5),
    ("dicom_preview", "preview.dcm", 5),
    ("seg_nrrd", "mask.seg.nrrd", 5),
    ("meshes", "meshes.zip", 15),
    ("mesh", "mesh.stl", 15),
    ("mesh", "mesh.glb", 15),
    ("mesh", "mesh.3mf", 15),
]


@pytest.fixture(scope="module")
def result(shared):  # noqa: F811
    small, mask, names = example_with_117_labels(shared)
    nearest = [((np.arange(new) + 0.5) * old / new).astype(int) for new, old in zip(SHAPE, mask.shape, strict=True)]
    scan = scans.resized(small, SHAPE)
    untold = dict.fromkeys(("PatientSex", "StudyID", "StudyDate", "StudyTime", "AccessionNumber"), "")
    datasets = series_of(scan, SliceThickness=f"{scan.spacing[2]:.4f}", **untold)
    frames = tuple(DicomFrame(each, None, np.array(each.ImagePositionPatient, float)) for each in datasets)
    scan = replace(scan, modality="CT", header=DicomHeader(frames, resampled=False))
    return labelled_result(scan, mask[np.ix_(*nearest)], names)


def memory_mb(field):
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith(field)) / 1000


def measured(timed, contender, function):
    """Its result, and a row with the CPU's time and the most memory that it added. Linux only."""
    gc.collect()
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before, started = memory_mb("VmRSS"), time.process_time()
    outcome, row = timed(JOB, contender, function)
    row |= {"CPU seconds": round(time.process_time() - started, 2), "added MB": round(memory_mb("VmHWM") - before)}
    return outcome, row


def test_clean_up_and_measurements(timed, result):
    spec = replace(result.models[0].spec, labels=tuple(organ.name for organ in result.organs))
    mask = result.mask.copy()
    clean_up(mask[:8].copy(), spec, 1)

    def measure():
        return replace(result, mask=mask, organs=clean_up(mask, spec, result.scan.voxel_ml)).mean_intensities

    means, row = measured(timed, "clean-up and measurements", measure)
    assert means["liver"] == pytest.approx(result.scan.voxels[mask == 5].mean())
    assert row["CPU seconds"] <= 1 and row["added MB"] <= MAX_ADDED_MB


@pytest.mark.parametrize(("kind", "name", "seconds"), OUTPUTS, ids=[name for _, name, _ in OUTPUTS])
def test_output(timed, result, tmp_path, kind, name, seconds):
    path, fresh = tmp_path / name, replace(result)
    _, row = measured(timed, name, lambda: fresh.save_as(kind, path))
    row["file MB"] = round(path.stat().st_size / 1e6, 1)
    if kind == "dicom_seg":
        bits = np.frombuffer(dcmread(path).PixelData, np.uint64)
        assert np.bitwise_count(bits).sum() == sum(organ.voxels for organ in result.organs)
    elif name == "mesh.glb":
        volumes = {name: mesh.volume / 1000 for name, mesh in trimesh.load(path, process=False).geometry.items()}
        assert volumes == pytest.approx({name: ml for name, ml in result.volumes_ml.items() if ml}, rel=0.01)
    assert path.stat().st_size > 10_000
    path.unlink()
    assert row["CPU seconds"] <= seconds and row["added MB"] <= MAX_ADDED_MB


def test_highdicoms_seg(timed, result, tmp_path):
    """It gets only the labels that were found, which is to its advantage."""
    numbers = np.zeros(256, np.uint8)
    numbers[[organ.value for organ in result.found]] = range(1, len(result.found) + 1)
    mask, path = numbers[result.mask], tmp_path / "seg.dcm"
    segments = [
        highdicom.seg.SegmentDescription(number, organ.name, codes.SCT.Tissue, codes.SCT.Tissue, "MANUAL")
        for number, organ in enumerate(result.found, start=1)
    ]

    def write():
        seg = highdicom.seg.Segmentation(
            source_images=[frame.instance for frame in result.scan.header.frames],
            pixel_array=mask,
            segmentation_type="BINARY",
            segment_descriptions=segments,
            series_instance_uid=highdicom.UID(),
            series_number=1,
            sop_instance_uid=highdicom.UID(),
            instance_number=1,
            **dict.fromkeys(("manufacturer", "manufacturer_model_name", "software_versions"), "x"),
            device_serial_number="x",
        )
        seg.save_as(path)
        return seg.NumberOfFrames

    frames, row = measured(timed, f"seg.dcm, by highdicom {highdicom.__version__}", write)
    row["file MB"] = round(path.stat().st_size / 1e6, 1)
    result.save_dicom_seg(path)
    assert frames == dcmread(path, stop_before_pixels=True).NumberOfFrames
    path.unlink()
