"""Files are whole or absent, on the disk when we say so, and as private as those they replace."""

import os
import signal
import stat
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import pytest

from runtime import OutputError
from runtime.support import files
from tests.processes import process_options

posix_only = pytest.mark.skipif(os.name != "posix", reason="modes and pipes are POSIX's")


@contextmanager
def by_name(path):
    with files.atomic_output(path) as partial, partial.open("wb") as file:
        yield file


@pytest.fixture(params=[files.open_output, by_name])
def opened(request):
    return request.param


def mode_of(file):
    return stat.S_IMODE(os.stat(file).st_mode)  # noqa: PTH116


@posix_only
@pytest.mark.parametrize("mode", [0o600, 0o640, 0o664, 0o400])
def test_a_replaced_file_keeps_its_mode_and_its_draft_is_private(tmp_path, opened, mode):
    (path := tmp_path / "seg.dcm").write_bytes(b"old")
    path.chmod(mode)
    with opened(path) as file:
        assert mode_of(file.fileno()) == 0o600
        file.write(b"new")
    assert (path.read_bytes(), mode_of(path), list(tmp_path.iterdir())) == (b"new", mode, [path])


def test_a_new_file_gets_the_usual_mode(tmp_path, opened):
    (tmp_path / "usual").touch()
    with opened(tmp_path / "new"):
        pass
    assert mode_of(tmp_path / "new") == mode_of(tmp_path / "usual")


def test_a_file_reaches_the_disk_before_its_name_does(tmp_path, monkeypatch, opened):
    path, flushes, fsync = tmp_path / "mask.nii", [], os.fsync

    def spy(descriptor):
        status = os.fstat(descriptor)
        flushes.append(("folder" if stat.S_ISDIR(status.st_mode) else status.st_size, path.exists()))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", spy)
    with opened(path) as file:
        file.write(b"whole")
    assert flushes == [(5, False)] + [("folder", True)] * (os.name == "posix")


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has files without a name")
@pytest.mark.parametrize("name", ["SIGTERM", "SIGKILL"])
def test_a_host_that_is_killed_while_saving_leaves_nothing(tmp_path, name):
    script = f"""
import os, signal, sys, numpy, runtime, runtime.writers.volume as writer
def parts(*_):
    yield bytes(10**6)
    os.kill(os.getpid(), signal.{name})
writer.nrrd_parts = parts
scan = runtime.Scan(numpy.zeros((2, 3, 4)), numpy.eye(4))
writer.write_volume(scan, scan.voxels[None], sys.argv[1])
"""
    (path := tmp_path / "mask.nrrd").write_bytes(b"old")
    done = subprocess.run(**process_options(sys.executable, "-c", script, path))
    assert done.returncode == -getattr(signal, name)
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


@pytest.mark.skipif(os.name != "nt", reason="only Windows locks open files")
def test_a_file_that_a_viewer_holds_is_left_as_it_is(tmp_path, opened):
    (path := tmp_path / "mask.nii").write_bytes(b"old")
    with path.open("rb"), pytest.raises(OutputError, match="open in another program"), opened(path) as file:
        file.write(b"new")
    assert (list(tmp_path.iterdir()), path.read_bytes()) == ([path], b"old")


def test_a_file_that_is_held_for_a_moment_is_waited_for(tmp_path, monkeypatch, opened):
    refusals, replace = [PermissionError(), PermissionError()], Path.replace

    def held(self, target):
        if refusals:
            raise refusals.pop()
        return replace(self, target)

    monkeypatch.setattr(files, "WAITS_FOR_A_HELD_FILE", (0, 0))
    monkeypatch.setattr(Path, "replace", held)
    with opened(tmp_path / "mask.nii") as file:
        file.write(b"new")
    assert (tmp_path / "mask.nii").read_bytes() == b"new"


@posix_only
def test_a_pipe_is_not_replaced(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(OutputError, match="a device or a pipe"):
        files.check_output(tmp_path / "pipe")
