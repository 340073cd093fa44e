"""A stack of frames, read into a Scan."""

from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from runtime.headers import DicomFrame, DicomHeader
from runtime.readers.dicom.frames import Frame
from runtime.readers.dicom.geometry import describe_unevenness, frame_affine, interpolated, plane_axes, regular_grid
from runtime.readers.dicom.pixels import stored_frames
from runtime.readers.dicom.stacks import grouped
from runtime.readers.dicom.tags import text
from runtime.readers.guards import volume_shape
from runtime.readers.values import rescaled_volume
from runtime.scan import Scan


def assemble(frames: list[Frame], files: Sequence[Path] = (), warnings: Sequence[str] = ()) -> Scan:
    first = frames[0]
    affine, indices = regular_grid(frames) if frames[1:] else (frame_affine(first, plane_axes(first)[2]), np.zeros(1))
    resampled = not np.array_equal(indices, np.arange(len(frames)))
    if resampled:
        warnings = (*warnings, describe_unevenness(frames))
    volume_shape((*first.shape, max(len(frames), round(indices[-1]) + 1)), "the series")
    voxels = rescaled_volume((len(frames), *first.shape), _planes(frames))
    sources = tuple(DicomFrame(frame.instance.tags, frame.number, np.array(frame.position)) for frame in frames)
    return Scan(
        interpolated(voxels, indices) if resampled else voxels,
        affine,
        modality=text(first.instance.tags, "Modality") or None,
        header=DicomHeader(sources, resampled),
        files=tuple(dict.fromkeys(files)),
        warnings=tuple(warnings),
    )


def _planes(frames: list[Frame]) -> Iterator[tuple[int, np.ndarray, float, float]]:
    for instance, levels in grouped(range(len(frames)), lambda z: frames[z].instance).items():
        level_of = {frames[z].index: z for z in levels}
        for index, stored in stored_frames(instance, level_of):
            z = level_of[index]
            yield z, stored, frames[z].slope, frames[z].intercept
