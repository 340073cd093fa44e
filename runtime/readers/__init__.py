"""Scans from files and from other libraries' objects. Each format's library is imported on first use."""

import os
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from runtime.errors import ScanError
from runtime.readers.guards import quietly, refusing
from runtime.readers.options import Options
from runtime.readers.paths import read_path
from runtime.readers.values import with_finite_values
from runtime.scan import Scan
from runtime.support.endings import Format
from runtime.support.files import PathLike

if TYPE_CHECKING:
    from pydicom import Dataset
    from SimpleITK import Image

Source: TypeAlias = "PathLike | Scan | Image | Dataset | Iterable[Dataset]"


def read_scan(
    source: Source,
    *,
    series: str | int | None = None,
    spacing: Sequence[float] | None = None,
    threads: int | None = None,
) -> Scan:
    """Read one volume from a file, a folder, a zip, a SimpleITK image or pydicom datasets, or raise ScanError.

    `series` chooses among several DICOM volumes: a key from the refusal's list, a SeriesInstanceUID or a
    SeriesNumber. `spacing` is the (x, y, z) millimetres of a PNG stack. Compressed DICOM is decoded on up to
    `threads` threads, by default one a core. Safe to call from several threads.
    """
    options = Options(None if series is None else str(series).strip(), spacing, threads)
    if isinstance(source, Scan):
        options.check(None, "a Scan")
        return source
    if isinstance(source, str | os.PathLike):
        if not os.fspath(source):
            raise ScanError("the path of the scan is empty")
        with quietly(), refusing(source):
            return with_finite_values(read_path(Path(source).absolute(), options))
    with quietly(), refusing(f"the {type(source).__name__}"):
        return with_finite_values(_read_object(source, options))


def dicom_slice(dataset: "Dataset") -> Scan:
    """One single-frame dataset as a Scan of shape (1, rows, columns), whose z step is the unit slice normal."""
    from runtime.readers.dicom import read_slice

    with quietly(), refusing("the dataset"):
        if not _is_instance(dataset, "pydicom", "Dataset"):
            raise ScanError(f"a DICOM slice is a pydicom Dataset, not {type(dataset).__name__}")
        return with_finite_values(read_slice(dataset))


def _read_object(source: Any, options: Options) -> Scan:
    if _is_instance(source, "SimpleITK", "Image"):
        from runtime.readers.volumes import itk_image

        options.check(None, "a SimpleITK image")
        return itk_image.read(source)
    if isinstance(source, np.ndarray):
        raise ScanError("an array has no voxel size or orientation: pass Scan(voxels, affine)")
    datasets = [source]
    if isinstance(source, Iterable) and not _is_instance(source, "pydicom", "Dataset"):
        datasets = list(source)
    if not datasets or not all(_is_instance(dataset, "pydicom", "Dataset") for dataset in datasets):
        raise ScanError(
            f"this {type(source).__name__} is not a scan: pass a path, a SimpleITK image, "
            "one or more pydicom datasets, or Scan(voxels, affine)"
        )
    from runtime.readers.dicom import read_datasets

    options.check(Format.DICOM, "DICOM datasets")
    return read_datasets(datasets, options)


def _is_instance(value: object, library: str, kind: str) -> bool:
    """An object of a library that nobody has imported cannot exist, so this never imports one."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
