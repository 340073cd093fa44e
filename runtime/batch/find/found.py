"""A scan that a search came upon, to be read later and perhaps on another machine."""

from dataclasses import dataclass
from pathlib import Path

from runtime.readers.description import VolumeInfo


@dataclass(frozen=True, repr=False)
class Found:
    """`path` is a file, or the folder of a DICOM volume's `files`. Within a zip, paths continue the `archive`'s.

    `series` is a DICOM volume's key, and `identity` a longer digest for series whose keys clash. `others` are
    named like its slices, but are not DICOM. `problem` says why it cannot be read; `skipped`, why it is no scan.
    `info` is what its headers say, if they can be read.
    """

    path: Path
    files: tuple[Path, ...] = ()
    archive: Path | None = None
    series: str = ""
    identity: str = ""
    others: tuple[Path, ...] = ()
    problem: str | None = None
    skipped: str | None = None
    info: VolumeInfo | None = None

    @property
    def on_disk(self) -> tuple[Path, ...]:
        """All that reading it depends on."""
        return (self.archive,) if self.archive else self.files + self.others
