"""Tells apart the kinds of thing that a program may pass as a scan."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from runtime.errors import ScanError
from runtime.readers.guards import quietly, refusing
from runtime.readers.holding import Holding, OneVolume
from runtime.readers.options import Options
from runtime.readers.paths import open_path
from runtime.scan import Scan
from runtime.support.endings import Format
from runtime.support.files import PathLike

if TYPE_CHECKING:
    from pydicom import Dataset
    from SimpleITK import Image

Source: TypeAlias = "PathLike | Scan | Image | Dataset | Iterable[Dataset]"


@contextmanager
def open_source(source: Source, options: Options) -> Iterator[Holding]:
    """While the block runs, the libraries are silent and any failure is a ScanError."""
    name = source if isinstance(source, str | os.PathLike) else f"the {type(source).__name__}"
    with quietly(), refusing(name), ExitStack() as opened:
        yield _holding(source, options, opened)


def _holding(source: Any, options: Options, opened: ExitStack) -> Holding:
    if isinstance(source, str | os.PathLike):
        return open_path(_absolute(source), options, opened)
    if isinstance(source, Scan):
        return OneVolume(
            format="Scan",
            shape=source.voxels.shape,
            affine=source.affine,
            load=source.voxels.copy,
            modality=source.modality,
        )
    if is_instance(source, "SimpleITK", "Image"):
        from runtime.readers.volumes import itk_image

        options.check(None, "a SimpleITK image")
        return itk_image.open_image(source)
    if isinstance(source, np.ndarray):
        raise ScanError("an array has no voxel size or orientation: pass Scan(voxels, affine)")
    is_list = isinstance(source, Iterable) and not is_instance(source, "pydicom", "Dataset")
    items = list(source) if is_list else [source]
    if items and all(is_instance(item, "pydicom", "Dataset") for item in items):
        from runtime.readers.dicom import open_datasets

        options.check(Format.DICOM, "DICOM datasets")
        return open_datasets(items)
    raise ScanError(
        f"this {type(source).__name__} is not a scan: pass a path, a SimpleITK image, "
        "one or more pydicom datasets, or Scan(voxels, affine)"
    )


def _absolute(path: PathLike) -> Path:
    if not os.fspath(path):
        raise ScanError("the path of the scan is empty")
    return Path(path).absolute()


def is_instance(value: object, library: str, kind: str) -> bool:
    """An object of a library that nobody has imported cannot exist, so this never imports one."""
    return isinstance(value, getattr(sys.modules.get(library), kind, ()))
