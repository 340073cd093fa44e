"""Files that appear whole or not at all, never over an input, and no more readable than the file that they replace."""

import os
import stat
import sys
import time
import uuid
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from runtime.errors import OutputError
from runtime.support.long_paths import unlimited

PathLike = str | os.PathLike[str]
# Windows cannot replace a file that is open. A virus scanner lets go within this time; a viewer does not.
WAITS_FOR_A_HELD_FILE = (0.02, 0.05, 0.15, 0.3, 0.5) if os.name == "nt" else ()
_OPEN_FILES = Path("/proc/self/fd")
_ACCESS_LIST = "system.posix_acl_access"


def check_output(path: PathLike, inputs: Iterable[Path] = ()) -> Path:
    """Refuse a destination that cannot be written, or that is one of the inputs under any name."""
    path = Path(path)
    with explaining(path):
        place = unlimited(path)
        if place.is_dir():
            raise OutputError(f"cannot write {path}: it is a folder")
        if not place.parent.is_dir():
            raise OutputError(f"cannot write {path}: the folder {path.parent} does not exist")
        if not os.access(place.parent, os.W_OK):
            raise OutputError(f"cannot write {path}: its folder is read-only")
        if place.exists() and not place.is_file():
            raise OutputError(f"cannot write {path}: it is a device or a pipe, not a file")
        if place.exists() and any(source.exists() and place.samefile(source) for source in map(unlimited, inputs)):
            raise OutputError(f"will not write {path}: it is an input")
    return path


@contextmanager
def explaining(name: object) -> Iterator[None]:
    """Turn the system's refusal into an OutputError."""
    try:
        yield
    except OSError as error:
        raise OutputError(f"cannot write {name}: {error.strerror or error}") from error


@contextmanager
def atomic_output(path: PathLike, inputs: Iterable[Path] = ()) -> Iterator[Path]:
    """Yield a hidden path beside `path`, with the same ending, and rename it to `path` on success."""
    path = check_output(path, inputs)
    with _hidden_name(path) as partial:
        if unlimited(path).exists():
            partial.touch(0o600)
        yield partial
        with partial.open("r+b") as file:
            os.fsync(file.fileno())
        put_in_place(partial, path)


@contextmanager
def open_output(path: PathLike, inputs: Iterable[Path] = ()) -> Iterator[BinaryIO]:
    """Yield a file that becomes `path` on success. On Linux it has no name until then, so a kill leaves nothing."""
    path = check_output(path, inputs)
    if (nameless := _nameless_file(path)) is None:
        with atomic_output(path) as partial, partial.open("wb") as file:
            yield file
        return
    with _hidden_name(path) as partial, os.fdopen(nameless, "wb") as file:
        yield file
        file.flush()
        os.fsync(nameless)
        # Without a `dir_fd`, which an absolute path leaves unused, Python would not follow the link in /proc.
        os.link(_OPEN_FILES / str(nameless), partial, src_dir_fd=nameless)
        put_in_place(partial, path)


def put_in_place(finished: Path, path: Path) -> None:
    """Rename a file that is on the disk to `path`, with the permissions of any file there, to outlast a power cut."""
    _copy_permissions(path, finished)
    for seconds in (*WAITS_FOR_A_HELD_FILE, None):
        try:
            unlimited(finished).replace(unlimited(path))
            break
        except PermissionError as error:
            if not WAITS_FOR_A_HELD_FILE:
                raise
            if seconds is None:
                cause = "it is open in another program, or read-only. It is unchanged: close it, or choose another name"
                raise OutputError(f"cannot replace {path}: {cause}") from error
            time.sleep(seconds)
    with suppress(OSError):  # Windows, and some network drives, cannot flush a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


@contextmanager
def _hidden_name(path: Path) -> Iterator[Path]:
    partial = unlimited(path).with_name(f".partial-{uuid.uuid4().hex[:12]}{''.join(path.suffixes[-2:])[-20:]}")
    try:
        with explaining(path):
            yield partial
    finally:
        with suppress(OSError):
            partial.unlink(missing_ok=True)


def _nameless_file(path: Path) -> int | None:
    """None where the system, or the folder's file system, has no such files."""
    if sys.platform == "linux" and _OPEN_FILES.is_dir():
        with suppress(OSError):
            return os.open(path.parent, os.O_TMPFILE | os.O_WRONLY, 0o600 if path.exists() else 0o666)
    return None


def _copy_permissions(old: Path, new: Path) -> None:
    if sys.platform == "win32" or not old.exists():
        return
    status = old.stat()
    for owner, group in ((-1, status.st_gid), (status.st_uid, -1)):
        with suppress(OSError):  # Only root may give a file away.
            os.chown(new, owner, group)
    if sys.platform == "linux":
        with suppress(OSError):
            os.setxattr(new, _ACCESS_LIST, os.getxattr(old, _ACCESS_LIST))
    # What the old file's group might do, another group may not.
    allowed = 0o777 if new.stat().st_gid == status.st_gid else 0o707
    with suppress(OSError):  # FAT has no modes.
        new.chmod(stat.S_IMODE(status.st_mode) & allowed)
