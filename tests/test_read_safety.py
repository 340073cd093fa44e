"""Damaged and oversized input, and how the readers behave inside a host."""

import logging
import os
import shutil
import sys
import warnings
import zipfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from pydicom import uid

from runtime import ScanError, read_scan
from runtime.readers import guards
from tests.dicom_series import (
    ENCODERS,
    assert_same_scan,
    enhanced_of,
    noise_scan,
    save_series,
    series_of,
    transcoded,
)
from tests.processes import run
from tests.test_read_volumes import RAS_AFFINE, itk_image, save_nifti, save_pngs

SCAN = noise_scan((3, 9, 11))
SYNTAXES = {syntax.keyword: syntax for syntax in (*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS)}
KINDS = [*SYNTAXES, "enhanced", "zip", "png", "nii", "nii.gz", "hdr", "nrrd", "nhdr", "mha", "mhd", "mgz"]
CHECKSUMMED = ("nii.gz", "mgz", "png")
EDITS = st.lists(st.tuples(st.integers(0, 9999), st.binary(min_size=1, max_size=4)), min_size=1, max_size=4)


def save_sample(kind, folder):
    """Writes a scan into `folder`, and returns the file to damage."""
    if kind in SYNTAXES:
        return save_series([transcoded(dataset, SYNTAXES[kind]) for dataset in series_of(SCAN)], folder)[1]
    if kind == "enhanced":
        return save_series([enhanced_of(series_of(SCAN))], folder)[0]
    if kind == "zip":
        save_series(series_of(SCAN), folder / ".unpacked")
        return Path(shutil.make_archive(folder / "scan", "zip", folder / ".unpacked"))
    if kind == "png":
        save_pngs(folder, range(6))
        return folder / "slice_1.png"
    if kind == "mgz":
        nibabel.MGHImage(SCAN.voxels.T, RAS_AFFINE).to_filename(folder / "scan.mgz")
    else:
        SimpleITK.WriteImage(itk_image(SCAN), folder / f"scan.{kind}", True)
    return folder / f"scan.{kind}"


def run_python(code, *arguments):
    done = run(sys.executable, "-c", code, *arguments, timeout=60)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.mark.parametrize("kind", KINDS)
def test_a_mutated_scan_is_read_or_refused_in_silence(tmp_path, kind, capfd, recwarn, caplog):
    path = save_sample(kind, tmp_path)
    original = path.read_bytes()
    options = {"spacing": (1, 1, 1) if kind == "png" else None}
    whole, outcomes = read_scan(tmp_path, **options), set()
    caplog.clear()

    @settings(suppress_health_check=[HealthCheck.too_slow])
    @example([], None)
    @example([], len(original) // 2)
    @given(EDITS, st.none() | st.integers(0, len(original)))
    def check(edits, length):
        mutated = bytearray(original)
        for place, replacement in edits:
            start = place % len(original)
            mutated[start : start + len(replacement)] = replacement
        path.write_bytes(mutated[:length])
        try:
            scan = read_scan(tmp_path, **options)
        except ScanError as error:
            assert len(str(error).splitlines()) == 1 and mutated[:length] != original
            outcomes.add("refused")
        else:
            assert np.isfinite(scan.voxels).all()
            if kind in CHECKSUMMED or mutated[:length] == original:
                assert_same_scan(scan, whole)
            outcomes.add("read")

    check()
    assert outcomes == {"read", "refused"}
    assert capfd.readouterr() == ("", "")
    assert not recwarn.list and not caplog.records


@pytest.mark.parametrize("kind", ["ExplicitVRLittleEndian", "enhanced", "nii"])
def test_a_changed_value_changes_that_voxel_and_nothing_else(tmp_path, kind):
    path = save_sample(kind, tmp_path)
    original = path.read_bytes()

    @given(st.integers(1, SCAN.voxels[0].size))
    def check(from_end):
        mutated = bytearray(original)
        mutated[-2 * from_end] ^= 1
        path.write_bytes(mutated)
        scan = read_scan(tmp_path)
        assert np.abs(scan.voxels - SCAN.voxels).sum() == 1 and not scan.warnings

    check()


def test_a_zip_with_a_wrong_checksum_is_refused(tmp_path):
    paths = save_series(series_of(noise_scan((3, 90, 110))), tmp_path / "in")
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for path in paths:
            archive.write(path, path.name)
    tail = paths[1].read_bytes()[-20:]
    (tmp_path / "a.zip").write_bytes((tmp_path / "a.zip").read_bytes().replace(tail, bytes(20)))
    with pytest.raises(ScanError, match=r"IM1\.dcm.*CRC"):
        read_scan(tmp_path / "a.zip")


def test_too_many_files_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "MAX_FILES", 2)
    for source in (save_sample("zip", tmp_path), tmp_path / ".unpacked"):
        with pytest.raises(ScanError, match="more than 2 files"):
            read_scan(source)


def test_a_deflated_file_may_not_expand_without_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(guards, "FREE_EXPANSION_BYTES", 0)
    datasets = series_of(SCAN, EncapsulatedDocument=bytes(2**21))
    save_series([transcoded(dataset, uid.DeflatedExplicitVRLittleEndian) for dataset in datasets], tmp_path)
    with pytest.raises(ScanError, match="expands past"):
        read_scan(tmp_path)


@pytest.mark.skipif(sys.platform != "linux", reason="caps memory with an rlimit")
def test_oversized_input_is_refused_from_headers_under_a_memory_cap(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("IM0", b"small")
        archive.filelist[0].file_size = 2**31
    save_nifti(tmp_path / "a.nii", dim=[3, 30000, 30000, 30000, 1, 1, 1, 1])
    save_series(series_of(SCAN, Rows=65535, Columns=65535), tmp_path / "dicom")
    code = """
import resource, sys, nibabel, runtime
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + 2**28,) * 2)
for path in sys.argv[1:]:
    try:
        runtime.read_scan(path)
    except runtime.ScanError as error:
        print(error)
"""
    assert run_python(code, *tmp_path.iterdir()).count("the limit") == 3


def test_no_library_is_imported_before_its_format_is_read(tmp_path):
    code = "import sys, runtime; runtime.read_scan(sys.argv[1]); print(*sys.modules)"
    imported = set(run_python(code, save_sample("mha", tmp_path)).split())
    assert not imported & {"nibabel", "pydicom", "SimpleITK", "nrrd", "PIL", "imagecodecs"}


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_pipes_and_link_loops_do_not_hang(tmp_path):
    save_series(series_of(SCAN), tmp_path)
    os.mkfifo(tmp_path / "pipe.nii")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert_same_scan(read_scan(tmp_path), SCAN)
    with pytest.raises(ScanError, match="not a regular file"):
        read_scan(tmp_path / "pipe.nii")


@pytest.mark.skipif(sys.platform == "win32", reason="links need a privilege there, and Wine makes none")
def test_a_broken_link_stops_a_series_only_where_it_stands_for_a_slice(tmp_path):
    save_series(series_of(SCAN), tmp_path)
    last = max(tmp_path.iterdir())
    (tmp_path / "notes").symlink_to("nowhere")
    assert_same_scan(read_scan(tmp_path), SCAN)
    last.unlink()
    last.symlink_to("nowhere")
    with pytest.raises(ScanError, match=f"{last.name} is named like a slice, but is a broken link"):
        read_scan(tmp_path)


def test_threads_read_alike_and_leave_the_settings_as_they_were(tmp_path):
    folders = [tmp_path / kind for kind in KINDS if kind != "png"]
    for folder in folders:
        folder.mkdir()
        save_sample(folder.name, folder)
        read_scan(folder)  # Imports may add filters of their own.
    before = list(warnings.filters)
    with ThreadPoolExecutor(8) as pool:
        for scan in pool.map(read_scan, folders * 4):
            assert_same_scan(scan, SCAN)
    assert warnings.filters == before and not logging.getLogger("pydicom").filters
