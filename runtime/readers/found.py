"""A scan that a search came upon, to be read later and perhaps on another machine."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

from runtime.errors import ScanError
from runtime.readers.entries import Entry, zip_entries
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import read_entry
from runtime.readers.values import with_finite_values
from runtime.scan import Scan


@dataclass(frozen=True, repr=False)
class Found:
    """`path` is a file, or the folder of a DICOM volume's `files`. Within a zip, paths continue the `archive`'s.

    `series` is a DICOM volume's key, and `identity` a longer digest for series whose keys clash. `others` are
    named like its slices, but are not DICOM. `problem` says why it cannot be read; `skipped`, why it is no scan.
    """

    path: Path
    files: tuple[Path, ...] = ()
    archive: Path | None = None
    series: str = ""
    identity: str = ""
    others: tuple[Path, ...] = ()
    problem: str | None = None
    skipped: str | None = None

    @property
    def on_disk(self) -> tuple[Path, ...]:
        """All that reading it depends on."""
        return (self.archive,) if self.archive else self.files + self.others

    def read(self, threads: int | None = None) -> Scan:
        if reason := self.problem or self.skipped:
            raise ScanError(reason)
        options = Options(threads=threads)
        with quietly(), refusing(self.path), ExitStack() as opened:
            entry_at: Callable[[Path], Entry] = Entry
            if self.archive:
                entry_at = {
                    member.path: member for member in opened.enter_context(zip_entries(self.archive))
                }.__getitem__
            if not self.series:
                return with_finite_values(read_entry(entry_at(self.path), options))
            from runtime.readers.dicom.search import read_volume

            files, others = list(map(entry_at, self.files)), list(map(entry_at, self.others))
            return with_finite_values(read_volume(files, others, self.path, self.series, options.decoding_threads))
