"""What holds for every output."""

import gzip
import io
import os
import subprocess
import sys
from dataclasses import replace
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace
from zipfile import ZipFile

import numpy as np
import pytest

from runtime import OutputError, read_scan
from runtime.support.long_paths import unlimited
from runtime.writers import check_outputs
from runtime.writers.kinds import KINDS
from tests.dicom_series import save_series, series_of
from tests.phantoms import phantom, threshold_result

NAMES = {
    "mask": "mask.nii.gz",
    "probabilities": "probabilities.nrrd",
    "masked": "masked.mha",
    "dicom_seg": "seg.dcm",
    "rtstruct": "rtstruct",
    "mesh": "mesh.STL",
    "report": "report.json",
    "preview": "preview.png",
    "dicom_sr": "sr.dcm",
    "dicom_preview": "preview.dcm",
    "seg_nrrd": "mask.seg.nrrd",
    "meshes": "meshes.zip",
    "coloured_mesh": "mesh.glb",
}
NOT_DICOM = [kind for kind in NAMES if not KINDS[kind].needs_dicom]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    folder = tmp_path_factory.mktemp("Quill")
    save_series(series_of(phantom()), folder, prefix="Ottoline")
    return threshold_result(read_scan(folder), {"probabilities": True})


def save(result, kind, path):
    methods = {"mask": "save", "coloured_mesh": "save_mesh"}
    getattr(result, methods.get(kind, f"save_{kind}"))(path)


def assert_refused(result, kind, path, cause):
    with pytest.raises(OutputError, match=cause):
        check_outputs(result.scan, {kind: path})
    with pytest.raises(OutputError, match=cause):
        save(result, kind, path)


@pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")
@pytest.mark.parametrize("empty", [False, True])
def test_all_are_written_in_silence_and_leave_the_result_alone(result, tmp_path, capfd, empty):
    if empty:
        result = threshold_result(replace(result.scan, voxels=result.scan.voxels * 0), {"probabilities": True})
    mask, voxels = result.mask.copy(), result.scan.voxels.copy()
    outputs = {kind: tmp_path / name for kind, name in NAMES.items()}
    check_outputs(result.scan, outputs)
    assert set(outputs) == set(KINDS) and not list(tmp_path.iterdir())
    for kind, path in outputs.items():
        save(result, kind, str(path))
    assert set(tmp_path.iterdir()) == set(outputs.values())
    assert capfd.readouterr() == ("", "")
    assert np.array_equal(result.mask, mask) and np.array_equal(result.scan.voxels, voxels)


@pytest.mark.parametrize("kind", NOT_DICOM)
def test_only_dicom_outputs_identify_the_patient(result, tmp_path, kind):
    save(result, kind, tmp_path / NAMES[kind])
    data, source = (tmp_path / NAMES[kind]).read_bytes(), result.scan.header.frames[0].instance
    data = gzip.decompress(data) if kind == "mask" else data
    secrets = ("Quill", "Ottoline", source.PatientID, source.PatientBirthDate, source.StudyInstanceUID, str(tmp_path))
    assert [secret for secret in secrets if secret.encode() in data] == []


@pytest.mark.parametrize("kind", NAMES)
def test_no_output_replaces_an_input(result, tmp_path, kind):
    source = result.scan.files[3]
    before = source.read_bytes()
    (Path.hardlink_to if os.name == "nt" else Path.symlink_to)(tmp_path / NAMES[kind], source)
    assert_refused(result, kind, tmp_path / NAMES[kind], "is an input")
    assert (tmp_path / NAMES[kind]).read_bytes() == before


@pytest.mark.parametrize("kind", NAMES)
def test_a_write_that_fails_midway_leaves_the_old_file(result, tmp_path, kind):
    resource, path = pytest.importorskip("resource"), tmp_path / NAMES[kind]
    save(result, kind, path)
    before, limits = path.read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(before) // 2, limits[1]))
    try:
        with pytest.raises(OutputError, match="File too large"):
            save(result, kind, path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == before


@pytest.mark.parametrize(
    ("kind", "name", "cause"),
    [
        ("mask", "mask.mhd", r"use \.mha"),
        ("masked", "masked.NHDR", r"use \.nrrd"),
        ("mask", "mask.gz", r"must end in \.nii\.gz or"),
        ("mesh", "mesh.obj", r"must end in \.stl"),
        ("report", "report", r"must end in \.json"),
        ("preview", "preview.jpg", r"must end in \.png"),
        ("meshes", "liver.stl", r"a folder or a \.zip"),
        ("meshes", "absent/meshes", "does not exist"),
        ("seg_nrrd", "mask.nrrd", r"must end in \.seg\.nrrd"),
        *((kind, f"absent/{name}", "does not exist") for kind, name in NAMES.items()),
    ],
)
def test_a_bad_path_is_refused_early_and_late(result, tmp_path, kind, name, cause):
    assert_refused(result, kind, tmp_path / name, cause)
    assert not list(tmp_path.iterdir())


class Pipe(io.RawIOBase):
    """It cannot seek, and knows no position."""

    def __init__(self):
        self.received = b""

    def writable(self):
        return True

    def write(self, data):
        self.received += bytes(data)
        return len(data)


@pytest.mark.parametrize("kind", NAMES)
def test_a_file_object_gets_what_a_path_gets(result, tmp_path, kind, monkeypatch):
    monkeypatch.setattr("runtime.writers.dicom.instance.datetime", SimpleNamespace(now=lambda: datetime(2027, 1, 1)))
    save(result, kind, path := tmp_path / f"out{KINDS[kind].usual_ending}")
    result.save_as(kind, pipe := Pipe())
    assert not pipe.closed
    if kind == "meshes":
        assert ZipFile(io.BytesIO(pipe.received)).read("bright.stl") == ZipFile(path).read("bright.stl")
    elif KINDS[kind].needs_dicom:  # These hold the time of writing.
        assert len(pipe.received) == path.stat().st_size and pipe.received[:400] == path.read_bytes()[:400]
    else:
        assert pipe.received == path.read_bytes() == result.to_bytes(kind)


def test_a_file_objects_format_follows_the_ending_or_its_name(result, tmp_path):
    with (tmp_path / "mask.nrrd").open("wb") as file:
        result.save(file)
    assert (tmp_path / "mask.nrrd").read_bytes() == result.to_bytes("mask", ".nrrd") == result.to_bytes("mask", "NRRD")
    with pytest.raises(OutputError, match=r"must end in \.stl"):
        result.to_bytes("mesh", ".obj")
    for target in (io.StringIO(), file, 3, None):
        with pytest.raises(OutputError, match="open for writing bytes"):
            result.save(target)
    with (tmp_path / "mask.nrrd").open("rb") as file, pytest.raises(OutputError, match="cannot write"):
        result.save(file)


def test_a_path_of_over_260_characters(result, tmp_path):
    folder = tmp_path.joinpath(*["a long name " * 5 + "é"] * 5)
    unlimited(folder).mkdir(parents=True)
    for _ in range(2):
        result.save_all({"mask": folder / "mask.nii", "meshes": folder / "meshes"})
    assert {path.name for path in unlimited(folder).rglob("*")} == {"mask.nii", "meshes", "bright.stl"}


def test_nothing_is_saved_unless_all_can_be(result, tmp_path):
    with pytest.raises(OutputError, match="must end in"):
        result.save_all({"mask": tmp_path / "mask.nii", "report": tmp_path / "report.txt"})
    assert not list(tmp_path.iterdir())


def test_two_outputs_cannot_share_a_path(result, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(OutputError, match="mask and masked outputs would both"):
        check_outputs(result.scan, {"mask": "out.nii", "masked": tmp_path / "out.nii"})


def test_an_unknown_kind_lists_the_known(result, tmp_path):
    with pytest.raises(OutputError, match=r"'stl'; choose from mask, .*rtstruct"):
        check_outputs(result.scan, {"stl": tmp_path / "mesh.stl"})


def test_a_mask_loads_no_other_outputs_library(tmp_path, pytestconfig):
    script = (
        "import sys, numpy, runtime.writers.volume as writer, runtime;"
        "scan = runtime.Scan(numpy.zeros((2, 3, 4)), numpy.eye(4));"
        "runtime.writers.check_outputs(scan, {'mask': sys.argv[1]});"
        "writer.write_volume(scan, scan.voxels[None], sys.argv[1]);"
        "print(*{'nibabel', 'pydicom', 'PIL', 'SimpleITK', 'skimage', 'scipy.sparse'} & set(sys.modules))"
    )
    command = [sys.executable, "-c", script, tmp_path / "mask.nrrd"]
    assert subprocess.check_output(command, cwd=pytestconfig.rootpath, text=True).split() == []
