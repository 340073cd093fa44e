"""`slabseg batch` on this machine."""

import logging
import os
import shutil
import signal
import sys
import threading
import weakref
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from pydicom.uid import generate_uid

from runtime import Segmenter
from runtime.batch import worker
from runtime.batch.find import dicom
from runtime.batch.journal import open_journal
from runtime.cli import main
from runtime.readers.entries import Archive
from runtime.support.spreadsheet import write_csv
from tests.archives import assert_mask_of, numbered_scan, save_nifti, save_threshold_model, statuses, table
from tests.dicom_series import save_series, series_of
from tests.processes import run

KILLED_WHILE_WRITING_SCAN_3 = """
import os, signal, sys
from runtime import Result, cli
from runtime.support.files import atomic_output

save = Result.save_as

def save_or_die(result, kind, path):
    if result.scan.files[0].name == "3.nii":
        with atomic_output(path) as partial:
            partial.write_bytes(b"half")
            os.kill(os.getpid(), signal.SIGKILL)
    save(result, kind, path)

Result.save_as = save_or_die
cli.main(sys.argv[1:])
"""


@pytest.fixture
def scans(tmp_path):
    for number in range(6):
        save_nifti(numbered_scan(number), tmp_path / "scans" / f"{number}.nii")
    return tmp_path / "scans"


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def model(tmp_path):
    return save_threshold_model(tmp_path / "bright.slabseg")


@pytest.fixture
def batch(model):
    return lambda folder, out, *more: main(["batch", str(folder), "--model", str(model), "-o", str(out), *more])


@pytest.fixture
def reads(monkeypatch):
    """The names of the scans that were read."""
    names, read = [], worker.read_found
    monkeypatch.setattr(worker, "read_found", lambda found, *more: names.append(found.path.name) or read(found, *more))
    return names


def test_scans_of_one_name_get_a_mask_each(tmp_path, batch, out):
    names = ["ct.nii", "CT.nii", "ct.nii.gz", "a/ct.nii", "A/ct.nii", "a_ct.nii", f"{'肝' * 80}/{'ct' * 120}.nii"]
    for number, name in enumerate(names):
        save_nifti(numbered_scan(number), tmp_path / "first" / name)
    save_nifti(numbered_scan(9), tmp_path / "second" / "ct.nii")
    assert batch(tmp_path / "first", out) == 0
    rows = {row["scan"]: row for row in table(out)}
    assert batch(tmp_path / "second", out) == 0
    assert len({row["mask"].lower() for row in table(out)}) == len(names) + 1
    assert table(out)[:-1] == sorted(rows.values(), key=lambda row: row["scan"])
    for number, name in enumerate(names):
        assert_mask_of(numbered_scan(number), rows[name], out)


@pytest.mark.parametrize("where", [".", "masks", ".."])
def test_outputs_are_never_taken_for_scans(scans, batch, reads, where):
    save_nifti(numbered_scan(6), scans / "masks" / "6.nii")
    before = {path: path.read_bytes() for path in scans.rglob("*.nii")}
    assert batch(scans, scans / where, "--also", "preview", "report") == batch(scans, scans / where) == 0
    assert len(table(scans / where)) == len(reads) == 7
    assert {path: path.read_bytes() for path in before} == before


def test_a_bad_scan_is_named_and_retried_and_the_rest_finish(scans, batch, out, reads, capsys, caplog):
    caplog.set_level(logging.DEBUG, "runtime")
    (scans / "2.nii").write_bytes((scans / "2.nii").read_bytes()[:500])
    assert batch(scans, out) == 1
    assert statuses(out) == {f"{n}.nii": "failed" if n == 2 else "done" for n in range(6)}
    assert "2.nii" in table(out)[2]["error"]
    assert len(list(out.glob("*.nii.gz"))) == 5
    printed = capsys.readouterr().err.splitlines()
    assert ["error: " in line and "2.nii" in line for line in printed if ".nii" in line] == [True]
    assert printed[-2].startswith("[6/6]")
    assert printed[-1] == "slabseg: error: 1 of 6 scans failed"
    assert str(scans) not in caplog.text
    reads.clear()
    assert batch(scans, out) == 1
    assert reads == ["2.nii"]


def test_only_what_changed_is_redone(scans, batch, out, reads):
    assert batch(scans, out) == 0
    rows, status = table(out), (scans / "0.nii").stat()
    mirrored = numbered_scan(0)
    mirrored.voxels[:] = mirrored.voxels[::-1].copy()
    os.utime(save_nifti(mirrored, scans / "0.nii"), ns=(status.st_atime_ns, status.st_mtime_ns))
    (out / rows[1]["mask"]).unlink()
    (out / rows[2]["mask"]).write_bytes(b"")
    (scans / "3.nii").write_bytes(b"junk")
    reads.clear()
    assert batch(scans, out) == 1
    assert sorted(reads) == ["0.nii", "1.nii", "2.nii", "3.nii"]
    for row, scan in zip(table(out), [mirrored, numbered_scan(1), numbered_scan(2)], strict=False):
        assert_mask_of(scan, row, out)
    assert (out / rows[3]["mask"]).exists()
    assert [table(out)[3][column] for column in ("status", "mask", "bright_ml", "codes")] == [
        "failed",
        "",
        "",
        "outdated",
    ]
    assert table(out)[4:] == rows[4:]


def test_a_killed_batch_resumes(scans, batch, model, out, reads):
    killed = run(sys.executable, "-c", KILLED_WHILE_WRITING_SCAN_3, "batch", scans, "--model", model, "-o", out)
    assert killed.returncode == -signal.SIGKILL
    kept = {path.name: path.stat().st_mtime_ns for path in out.glob("*.nii.gz")}
    assert len(kept) >= 2
    assert set(statuses(out).values()) == {"pending"}
    assert not any(name.startswith("3") for name in kept)
    assert batch(scans, out) == 0
    # The other scan in flight may have got its final name just before the kill, but not its record.
    assert sum((out / name).stat().st_mtime_ns != time for name, time in kept.items()) <= 1
    assert len(reads) <= 4
    for number, row in enumerate(table(out)):
        assert_mask_of(numbered_scan(number), row, out)
    assert not list(out.rglob(".partial*"))


def test_a_scan_that_kills_the_process_holds_up_no_other(scans, batch, out, monkeypatch):
    read = worker.read_found

    def read_or_stop(found, *more):
        if found.path.name == "0.nii":
            raise KeyboardInterrupt
        return read(found, *more)

    monkeypatch.setattr(worker, "read_found", read_or_stop)
    monkeypatch.setattr("runtime.batch.local.SCANS_AT_ONCE", 1)
    assert batch(scans, out) == batch(scans, out) == 130
    assert list(statuses(out).values()) == ["pending"] + ["done"] * 5


def test_a_second_batch_on_one_output_folder_is_refused(scans, batch, out, capsys):
    assert batch(scans, out) == 0
    with open_journal(out) as journal:
        assert batch(scans, out) == 6
        assert journal.drafts.is_dir()
    assert "another batch is writing" in capsys.readouterr().err
    assert len(table(out)) == 6


def test_the_next_scan_is_read_meanwhile_and_no_more(scans, batch, out, monkeypatch):
    read, segment = worker.read_found, Segmenter.segment
    in_memory, counts, two_are_read = weakref.WeakSet(), [], threading.Event()

    def counting_read(found, *more):
        in_memory.add(scan := read(found, *more))
        counts.append(len(in_memory))
        if len(counts) >= 2:
            two_are_read.set()
        return scan

    def waiting_segment(*arguments, **options):
        assert two_are_read.wait(20)
        return segment(*arguments, **options)

    monkeypatch.setattr(worker, "read_found", counting_read)
    monkeypatch.setattr(Segmenter, "segment", waiting_segment)
    assert batch(scans, out) == 0
    assert max(counts) == 2


def test_dicom_gets_a_seg_and_its_tags_stay_out_of_names_and_the_table(tmp_path, batch, out):
    both = [series_of(numbered_scan(number), SeriesDescription="Quill", SeriesNumber=number) for number in (0, 1)]
    save_series(both[0] + both[1] + series_of(numbered_scan(0), SeriesDescription="Quill scout"), tmp_path / "in")
    assert batch(tmp_path / "in", out, "--also", "dicom-seg", "rtstruct", "mesh") == 0
    assert sorted(row["status"] for row in table(out)) == ["done", "done", "skipped"]
    sources = {pydicom.dcmread(path).ReferencedSeriesSequence[0].SeriesInstanceUID for path in out.glob("*.seg.dcm")}
    assert sources == {series[0].SeriesInstanceUID for series in both}
    assert len(list(out.glob("*.slabseg-bright.*"))) == 8
    written = str([*out.iterdir(), *table(out)])
    assert not any(value in written for value in ("Quill", "MRN-77120", "19510203", "1.2.826"))


def test_a_zip_is_opened_once_for_each_reader_however_many_scans_it_holds(scans, batch, out, monkeypatch):
    shutil.make_archive(scans.parent / "in" / "all", "zip", scans)
    opened, open_zip = [], Archive.__init__
    monkeypatch.setattr(Archive, "__init__", lambda archive, file: opened.append(archive) or open_zip(archive, file))
    assert batch(scans.parent / "in", out) == 0
    assert len(table(out)) == 6
    assert len(opened) <= 1 + worker.SCANS_AT_ONCE
    assert all(archive.zip.fp is None for archive in opened)


def test_a_series_is_parsed_once_for_each_reader_however_many_phases_it_has(tmp_path, batch, out, monkeypatch):
    phases = [replace(numbered_scan(0), voxels=np.roll(numbered_scan(0).voxels, n, axis=2)) for n in range(6)]
    shared = {keyword: generate_uid() for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")}
    datasets = [one for n, scan in enumerate(phases) for one in series_of(scan, AcquisitionNumber=n + 1, **shared)]
    save_series(datasets, tmp_path / "in")
    parsed, parse = [], dicom.from_file
    monkeypatch.setattr(dicom, "from_file", lambda entry: parsed.append(entry) or parse(entry))
    assert batch(tmp_path / "in", out) == 0
    assert len(parsed) <= len(datasets) * (2 + worker.SCANS_AT_ONCE)
    for scan, row in zip(phases, table(out), strict=True):
        assert_mask_of(scan, row, out)


def test_no_cell_runs_as_a_formula(tmp_path, batch, out):
    for name in ("=1+1.nii", os.fsdecode(b"\xff.nii")):
        save_nifti(numbered_scan(0), tmp_path / "in" / name)
    assert batch(tmp_path / "in", out) == 0
    assert list(statuses(out)) == ["'=1+1.nii", "\\udcff.nii"]
    write_csv(out / "volumes.csv", ["@a"], [[cell] for cell in (" +1", "-1", -1, "a;=1", "a-b")])
    assert [row["'@a"] for row in table(out)] == ["' +1", "'-1", "-1", "a;'=1", "a-b"]


def test_refusals_are_one_line(tmp_path, scans, batch, out, capsys):
    (tmp_path / "empty").mkdir()
    for arguments, status, message in [
        ((tmp_path / "empty", out), 1, "holds no scan"),
        ((scans / "0.nii", out), 3, "is not a folder"),
        ((scans, scans / "0.nii"), 1, "Not a directory"),
        ((scans, out, "--backend", "abacus"), 5, "unknown backend"),
        ((scans, out, "--labels", "spleen"), 4, "there is no label 'spleen'"),
        ((scans, out, "--ray", "local", "--device", "cuda:1"), 5, "Ray gives each worker its GPU"),
    ]:
        assert batch(*arguments) == status
        assert message in capsys.readouterr().err.splitlines()[-1]


def test_other_commands_import_only_its_options():
    code = "import sys, runtime.cli.batch; print(*(m for m in sys.modules if m.startswith(('runtime.batch', 'ray'))))"
    done = run(sys.executable, "-c", code)
    assert done.returncode == 0 and done.stdout.split() == []
