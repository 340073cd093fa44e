"""A source whose headers have been read, and whose voxels have not."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np

from runtime.caveats import Caveat
from runtime.readers.description import VolumeInfo, plane_name
from runtime.readers.options import Options
from runtime.readers.values import with_missing_values
from runtime.scan import Scan, checked_affine
from runtime.scan.headers import NiftiHeader


class Holding(Protocol):
    def describe(self) -> list[VolumeInfo]: ...

    def read(self, options: Options) -> Scan: ...


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OneVolume:
    """The holding of every format but DICOM. `load` returns the voxels, whose `shape` is (z, y, x)."""

    format: str
    shape: tuple[int, ...]
    affine: np.ndarray
    load: Callable[[], np.ndarray]
    modality: str | None = None
    header: NiftiHeader | None = None
    files: tuple[Path, ...] = ()
    warnings: tuple[Caveat, ...] = ()

    def describe(self) -> list[VolumeInfo]:
        affine = checked_affine(self.affine)
        slices, rows, columns = self.shape
        x, y, z = np.linalg.norm(affine[:3, :3], axis=0).tolist()
        info = VolumeInfo(
            format=self.format,
            size=(columns, rows, slices),
            spacing=(x, y, z),
            orientation=plane_name(affine),
            modality=self.modality,
        )
        return [info]

    def read(self, options: Options) -> Scan:
        affine = checked_affine(self.affine)
        scan = Scan(
            self.load(), affine, modality=self.modality, header=self.header, files=self.files, warnings=self.warnings
        )
        return with_missing_values(scan)
