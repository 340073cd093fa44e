"""Scans from files and from other libraries' objects. Each format's library is imported on first use."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from runtime.errors import ScanError
from runtime.readers.description import Identifiers, VolumeInfo
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.sources import Source, is_instance, open_source
from runtime.scan import Scan

if TYPE_CHECKING:
    from pydicom import Dataset

__all__ = ["Identifiers", "Source", "VolumeInfo", "dicom_slice", "list_volumes", "read_scan"]


def read_scan(
    source: Source,
    *,
    series: str | int | None = None,
    spacing: Sequence[float] | None = None,
    threads: int | None = None,
) -> Scan:
    """Read one volume, or raise ScanError. Safe to call from several threads.

    `source` is a file, a folder or a zip; a file's bytes, or a binary file object; a list of DICOM paths or
    pydicom datasets; or a nibabel or SimpleITK image. `series` chooses among several volumes: a key from
    `list_volumes`, a SeriesInstanceUID or a SeriesNumber. `spacing` is the (x, y, z) millimetres of a PNG stack.
    Compressed DICOM is decoded on up to `threads` threads, by default one a core.
    """
    options = Options(None if series is None else str(series).strip(), spacing, threads)
    if isinstance(source, Scan):
        options.check(None, "a Scan")
        return source
    with open_source(source, options) as holding:
        return holding.read(options)


def list_volumes(source: Source, *, spacing: Sequence[float] | None = None) -> list[VolumeInfo]:
    """The volumes that `read_scan` chooses among, from their headers. Raises ScanError where there is none."""
    with open_source(source, Options(spacing=spacing)) as holding:
        return holding.describe()


def dicom_slice(dataset: "Dataset") -> Scan:
    """One single-frame dataset as a Scan of shape (1, rows, columns), whose z step is the unit slice normal."""
    from runtime.readers.dicom import read_slice

    with quietly(), refusing("the dataset"):
        if not is_instance(dataset, "pydicom", "Dataset"):
            raise ScanError(f"a DICOM slice is a pydicom Dataset, not {type(dataset).__name__}")
        return read_slice(dataset)
