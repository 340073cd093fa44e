"""Files on disk and members of a zip, behind one interface. Nothing is ever extracted."""

import io
import os
import re
import zipfile
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass, field
from itertools import islice
from pathlib import Path, PurePosixPath
from typing import IO

from runtime.errors import ScanError
from runtime.readers.guards import check_file_count, is_clutter
from runtime.readers.zips import CheckedMember, checked_members
from runtime.support.long_paths import real_path, unlimited


@dataclass(frozen=True)
class Entry:
    """A file on disk."""

    path: Path

    def __str__(self) -> str:
        return str(self.path)

    @staticmethod
    def existing(path: Path) -> "Entry":
        if not unlimited(path).is_file():
            cause = "is not a regular file or a folder" if unlimited(path).exists() else "does not exist"
            raise ScanError(f"{path} {cause}")
        return Entry(path)

    @property
    def name(self) -> str:
        return self.path.name

    @property
    def on_disk(self) -> Path | None:
        return self.path

    @property
    def size(self) -> int:
        return unlimited(self.path).stat().st_size

    @property
    def name_pattern(self) -> tuple[Path, str]:
        """What the files of one numbered run have in common."""
        return self.path.parent, re.sub(r"\d+", "#", self.name.lower())

    def open(self) -> IO[bytes]:
        return unlimited(self.path).open("rb")

    def beside(self, name: str) -> "Entry | None":
        path = self.path.parent / name
        return Entry(path) if unlimited(path).is_file() else None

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
class Member(Entry):
    """A file in a zip. Its path continues the zip's own."""

    archive: "Archive" = field(compare=False, repr=False)
    parts: tuple[str, ...] = field(repr=False)

    @property
    def name(self) -> str:
        return self.parts[-1]

    @property
    def on_disk(self) -> Path | None:
        return self.archive.file.on_disk

    @property
    def size(self) -> int:
        return self.archive.members[self.parts].file_size

    def open(self) -> IO[bytes]:
        # Parsers make many tiny reads and short steps back, which a bare zip stream serves slowly.
        return io.BufferedReader(CheckedMember(self.archive.zip, self.archive.members[self.parts]))

    def beside(self, name: str) -> Entry | None:
        parts = (*self.parts[:-1], *name.split("/"))
        return Member(self.path.parent / name, self.archive, parts) if parts in self.archive.members else None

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
            self.members = checked_members(self.zip, file, file.size)
            self.close = opened.pop_all().close
        self._parts_at: dict[Path, tuple[str, ...]] = {}
        repeats: Counter[Path] = Counter()
        for parts in sorted(self.members):
            path = file.path.joinpath(*parts)
            repeats[path] += 1
            # On Windows, paths that differ only by case are equal. All but the first get a mark.
            self._parts_at[path if repeats[path] == 1 else path.with_name(f"~{repeats[path]}~{path.name}")] = parts

    def __enter__(self) -> "Archive":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def entries(self) -> list[Entry]:
        return [Member(path, self, parts) for path, parts in self._parts_at.items()]

    def entry(self, path: Path) -> Entry:
        """The member whose path, which continues the zip's own, this is."""
        if path not in self._parts_at:
            raise ScanError(f"{path} does not exist")
        return Member(path, self, self._parts_at[path])


def files_of(*entries: Entry) -> tuple[Path, ...]:
    """What no output may replace."""
    return tuple(dict.fromkeys(filter(None, (entry.on_disk for entry in entries))))


def walk(folder: Path, on_error: Callable[[OSError], None]) -> Iterator[list[Entry]]:
    """The files of a folder, then of each one under it, without hidden ones. Links are followed, each folder once."""
    seen: set[Path] = set()
    top = unlimited(folder)
    for parent, folders, names in os.walk(top, onerror=on_error, followlinks=True):
        if (real := real_path(Path(parent))) in seen:
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not is_clutter(name))
        files = (name for name in sorted(names) if not is_clutter(name) and not _is_special(Path(parent, name)))
        plain = folder / Path(parent).relative_to(top)
        yield [Entry(plain / name) for name in files]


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
        check_file_count(subfolders + len(entries), folder)
    return sorted(entries, key=str)
