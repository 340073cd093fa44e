"""What the caller says about how to read a scan."""

from collections.abc import Sequence
from dataclasses import dataclass

from runtime.errors import ScanError
from runtime.support.cpu import usable_cores
from runtime.support.endings import Format
from runtime.support.threads import check_threads

# Beyond this, parsing and storing the slices limit the speed: an estimate.
MAX_THREADS = 8


@dataclass(frozen=True)
class Options:
    series: str | None = None
    spacing: Sequence[float] | None = None
    threads: int | None = None

    def __post_init__(self) -> None:
        check_threads(self.threads, ScanError)

    @property
    def decoding_threads(self) -> int:
        return min(self.threads or usable_cores(), MAX_THREADS)

    def check(self, kind: Format | None, name: object) -> None:
        if self.series is not None and kind is not Format.DICOM:
            raise ScanError(f"series chooses among DICOM volumes, and does not apply to {name}")
        if self.spacing is not None and kind is not Format.PNG:
            raise ScanError(f"spacing is for PNG stacks, and does not apply to {name}")
