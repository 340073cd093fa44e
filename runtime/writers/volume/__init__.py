"""Voxels on a scan's grid, as NIfTI, NRRD, MetaImage or MGZ.

All four hold any affine, shear included. The files are written here and not by ITK, which needs a
copy of the volume, compresses several times more slowly, and prints its errors.
"""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, BinaryIO

import numpy as np

from runtime.scan import Scan
from runtime.support.endings import ending_of
from runtime.support.files import PathLike, open_output
from runtime.writers.volume.formats import GZIP, deflated, metaimage_parts, mgh_parts, nifti_parts, nrrd_parts
from runtime.writers.volume.slicer import segment_fields

if TYPE_CHECKING:
    from runtime.writers.findings import Findings

MASKED_OUT_HU = -1024


def write_mask(result: "Findings", file: BinaryIO, ending: str) -> None:
    _write(result, result.mask[None], file, ending, segment_fields(result) if ending.endswith(".nrrd") else {})


def write_probabilities(result: "Findings", file: BinaryIO, ending: str) -> None:
    assert result.probabilities is not None
    _write(result, result.probabilities, file, ending, {})


def write_masked(result: "Findings", file: BinaryIO, ending: str) -> None:
    voxels, box = result.scan.voxels, result.box
    holds_air = result.is_ct and np.can_cast(np.int16, voxels.dtype)
    masked = np.full_like(voxels, MASKED_OUT_HU if holds_air else 0)
    if box:
        np.copyto(masked[box], voxels[box], where=result.mask[box] > 0)
    _write(result, masked[None], file, ending, {})


def write_volume(scan: Scan, channels: np.ndarray, path: PathLike) -> None:
    """`channels` is [channel, z, y, x]. One channel makes a plain 3D file."""
    with open_output(path, scan.files) as file:
        file.writelines(_parts(scan, channels, ending_of(str(path)) or ".nii", note="", fields={}))


def _write(result: "Findings", channels: np.ndarray, file: BinaryIO, ending: str, fields: Mapping[str, str]) -> None:
    for part in _parts(result.scan, channels, ending, note=result.header_note, fields=fields):
        file.write(part)


def _parts(scan: Scan, channels: np.ndarray, ending: str, *, note: str, fields: Mapping[str, str]) -> Iterator[bytes]:
    if ending.endswith(".nrrd"):
        return nrrd_parts(scan, channels, {"slabseg": note, **fields} if note else fields)
    if ending == ".mha":
        return metaimage_parts(scan, channels, note)
    parts = (mgh_parts if ending in (".mgz", ".mgh") else nifti_parts)(scan, channels, note)
    return deflated(parts, GZIP) if ending.endswith("gz") else parts
