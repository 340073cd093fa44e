"""A stack of frames, read into a Scan."""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from pathlib import Path

import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers.dicom.frames import Frame
from runtime.readers.dicom.geometry import describe_unevenness, frame_affine, interpolated, plane_axes, regular_grid
from runtime.readers.dicom.pixels import is_compressed, stored_frames
from runtime.readers.dicom.tags import text
from runtime.readers.dicom.values import physical_volume
from runtime.readers.grouping import grouped
from runtime.readers.guards import quietly, volume_shape
from runtime.readers.values import with_missing_values
from runtime.scan import Scan
from runtime.scan.headers import DicomFrame, DicomHeader

Decoders = Iterator[tuple[int, Callable[[], np.ndarray]]]


def assemble(frames: list[Frame], files: Sequence[Path], warnings: Sequence[str] = (), threads: int = 1) -> Scan:
    first = frames[0]
    affine, indices = regular_grid(frames) if frames[1:] else (frame_affine(first, plane_axes(first)[2]), np.zeros(1))
    resampled = not np.array_equal(indices, np.arange(len(frames)))
    if resampled:
        warnings = (*warnings, describe_unevenness(frames))
    volume_shape((*first.shape, max(len(frames), round(indices[-1]) + 1)), "the series")
    voxels, of_values = _voxels(frames, threads)
    sources = tuple(DicomFrame(frame.instance.tags, frame.number, np.array(frame.position)) for frame in frames)
    scan = Scan(
        interpolated(voxels, indices) if resampled else voxels,
        affine,
        modality=text(first.instance.tags, "Modality") or None,
        header=DicomHeader(sources, resampled),
        files=tuple(dict.fromkeys(files)),
        warnings=(*warnings, *of_values),
        units=_units(frames),
    )
    return with_missing_values(scan)


def _units(frames: list[Frame]) -> str | None:
    stated = sorted(set(filter(None, (frame.units for frame in frames))))
    if len(stated) > 1:
        raise ScanError(f"the slices of the series have different units: {', '.join(map(ascii, stated[:4]))}")
    return stated[0] if stated else None


def _voxels(frames: list[Frame], threads: int) -> tuple[np.ndarray, list[Caveat]]:
    decoders = _decoders(frames)
    with ThreadPoolExecutor(threads, "slabseg") as pool:
        if threads > 1 and any(is_compressed(frame.instance) for frame in frames):
            decoders = _started_ahead(decoders, pool, 2 * threads)
        return physical_volume(frames, ((z, decode()) for z, decode in decoders))


def _decoders(frames: list[Frame]) -> Decoders:
    for instance, levels in grouped(range(len(frames)), lambda z: frames[z].instance).items():
        level_of = {frames[z].index: z for z in levels}
        yield from ((level_of[index], decode) for index, decode in stored_frames(instance, level_of))


def _started_ahead(decoders: Decoders, pool: Executor, count: int) -> Decoders:
    """The codecs release the GIL. Only `count` frames are under way, so that the volume is never held twice."""
    started: deque[tuple[int, Callable[[], np.ndarray]]] = deque()
    for z, decode in decoders:
        started.append((z, pool.submit(quietly()(decode)).result))
        if len(started) > count:
            yield started.popleft()
    yield from started
