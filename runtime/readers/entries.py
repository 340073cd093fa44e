"""Files on disk and members of a zip, behind one interface. Nothing is ever extracted."""

import io
import os
import re
import zipfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO, Any

from runtime.errors import ScanError
from runtime.readers.guards import MAX_FILES, expansion_limit


@dataclass(frozen=True)
class Entry:
    """A file on disk."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @staticmethod
    def existing(path: Path) -> "Entry":
        if not path.is_file():
            raise ScanError(f"{path} is not a regular file or a folder" if path.exists() else f"{path} does not exist")
        return Entry(path)

    @property
    def on_disk(self) -> Path | None:
        return self.path

    @property
    def size(self) -> int:
        return self.path.stat().st_size

    @property
    def name_pattern(self) -> tuple[Path, str]:
        """What the files of one numbered run have in common."""
        return self.path.parent, re.sub(r"\d+", "#", self.path.name.lower())

    def open(self) -> IO[bytes]:
        return self.path.open("rb")

    def beside(self, name: str) -> "Entry | None":
        path = self.path.parent / name
        return Entry(path) if path.is_file() else None

    def neighbours(self) -> "list[Entry]":
        """The files of its folder, itself among them."""
        return folder_entries(self.path.parent, nested=False)

    def data_file(self, name: str) -> "Entry":
        """The file that this header names. It may not point at files outside the header's own folder."""
        relative = PurePosixPath(name.replace("\\", "/"))
        if relative.is_absolute() or ".." in relative.parts or Path(name).drive:
            raise ScanError(f"{self} names a data file outside its own folder: {name!r}")
        if name.startswith("LIST") or re.search(r"%\d*d", name):
            raise ScanError(f"{self} spreads its voxels over several data files: save it as one file")
        if (entry := self.beside(str(relative))) is None:
            raise ScanError(f"the data file {name!r} of {self} is missing")
        return entry


@dataclass(frozen=True)
class InMemory(Entry):
    """A file's content. Its path is only what messages call it. `origin` is the file that it was read from."""

    content: bytes = field(compare=False, repr=False)
    origin: Path | None = field(default=None, repr=False)

    @property
    def on_disk(self) -> Path | None:
        return self.origin

    @property
    def size(self) -> int:
        return len(self.content)

    def open(self) -> IO[bytes]:
        stream: Any = io.BytesIO(self.content)
        return io.BufferedReader(stream)

    def beside(self, name: str) -> Entry | None:
        return None

    def neighbours(self) -> list[Entry]:
        return [self]


@dataclass(frozen=True)
class Member(Entry):
    """A file in a zip. Its path continues the zip's own."""

    archive: "Archive" = field(compare=False, repr=False)

    @property
    def on_disk(self) -> Path | None:
        return self.archive.file.on_disk

    @property
    def size(self) -> int:
        return self.archive.index[self.path].file_size

    def open(self) -> IO[bytes]:
        # Parsers make many tiny reads and short steps back, which a bare zip stream serves slowly.
        stream: Any = self.archive.zip.open(self.archive.index[self.path])
        return io.BufferedReader(stream)

    def beside(self, name: str) -> Entry | None:
        path = self.path.parent / name
        return Member(path, self.archive) if path in self.archive.index else None

    def neighbours(self) -> list[Entry]:
        return [entry for entry in self.archive.entries if entry.path.parent == self.path.parent]


class Archive:
    """An open zip. Opening takes time by the number of members, so keep it open to read many scans from it."""

    def __init__(self, file: Entry) -> None:
        self.file = file
        with ExitStack() as opened:
            stream = opened.enter_context(file.open())
            if not zipfile.is_zipfile(stream):
                raise ScanError(f"{file} is cut short or damaged: the zip has no directory")
            self.zip = opened.enter_context(zipfile.ZipFile(stream))
            self.index = _checked_index(file, self.zip.infolist())
            self.close = opened.pop_all().close

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def entries(self) -> list[Entry]:
        return [Member(path, self) for path in sorted(self.index)]

    def entry(self, path: Path) -> Entry:
        """The member whose path, which continues the zip's own, this is."""
        if path not in self.index:
            raise ScanError(f"{path} does not exist")
        return Member(path, self)


def files_of(*entries: Entry) -> tuple[Path, ...]:
    """What no output may replace."""
    return tuple(dict.fromkeys(filter(None, (entry.on_disk for entry in entries))))


def walk(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[list[Entry]]:
    """The files of a folder, then of each one under it, without hidden ones. Links are followed, each folder once."""
    seen: set[str] = set()
    for parent, folders, names in os.walk(folder, onerror=on_error, followlinks=True):
        if (real := os.path.realpath(parent)) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        paths = (Path(parent, name) for name in sorted(names) if not is_clutter(name))
        yield [Entry(path) for path in paths if not _is_special(path)]


def _is_special(path: Path) -> bool:
    """Opening a pipe or a device may block. A broken link is no such file: it may stand for a missing slice."""
    try:
        return not path.is_file() and path.exists()
    except OSError:
        return False


def folder_entries(folder: Path, *, nested: bool = True) -> list[Entry]:
    """The files of one scan's folder."""

    def refuse(error: OSError) -> None:
        raise error

    entries: list[Entry] = []
    for subfolders, files in enumerate(islice(walk(folder, refuse), None if nested else 1)):
        entries += files
        _check_count(subfolders + len(entries), folder)
    return sorted(entries, key=str)


def _checked_index(file: Entry, members: list[zipfile.ZipInfo]) -> dict[Path, zipfile.ZipInfo]:
    _check_count(len(members), file.path)
    expanded, limit = sum(member.file_size for member in members), expansion_limit(file.size)
    if expanded > limit:
        raise ScanError(f"{file} expands to {expanded:,} bytes; the limit for a zip of its size is {limit:,}")
    index: dict[Path, zipfile.ZipInfo] = {}
    for member in members:
        parts = [part for part in member.filename.replace("\\", "/").split("/") if part not in ("", ".", "..")]
        if member.is_dir() or any(map(is_clutter, parts)):
            continue
        # zipfile puts no bound on what one read of the other methods expands to.
        if member.flag_bits & 1 or member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise ScanError(f"{file} is encrypted, or not compressed with deflate: unpack it first")
        if index.setdefault(file.path.joinpath(*parts), member) is not member:
            raise ScanError(f"{file} holds several files named {member.filename!r}")
    return index


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def _check_count(count: int, container: Path) -> None:
    if count > MAX_FILES:
        raise ScanError(f"{container} holds more than {MAX_FILES:,} files, which is the limit for one scan")
