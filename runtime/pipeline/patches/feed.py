"""Cut the patches out of a prepared scan, in the order that leaves the least open."""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import combinations, product
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from runtime.backends.base import Backend, Lane
from runtime.model.patches import Window
from runtime.pipeline.patches.blender import Blender
from runtime.pipeline.patches.volumes import Volume
from runtime.pipeline.schedule import Job, Timings

if TYPE_CHECKING:
    from runtime.pipeline.patches.on_gpu import GpuBlender

Item = TypeVar("Item")
# From this size, the folds' working memory matters more than the time to take it again for each row.
LARGE_PATCH_VOXELS = 2**19


def patch_jobs(
    channels: Sequence[Volume],
    window: Window,
    blender: "Blender | GpuBlender",
    folds: Sequence[Backend],
    *,
    workers: Executor,
    timings: Timings,
) -> Iterator[Job]:
    """A row of patches is prepared at once, and goes through one fold after another."""
    layout = blender.layout
    (*outer, inner), starts = layout.order, layout.starts
    flips = [axes for count in range(len(window.mirror) + 1) for axes in combinations(window.mirror, count)]
    takes_turns = len(folds) > 1 and math.prod(window.size) >= LARGE_PATCH_VOXELS
    along_row = layout.needed(inner)

    def start_row(numbers: tuple[int, ...]) -> tuple[dict[int, int], list[Callable[[], np.ndarray]]]:
        first, last = (dict(zip(layout.order, (*numbers, end), strict=True)) for end in (along_row[0], along_row[-1]))
        box = [range(starts[axis][first[axis]], starts[axis][last[axis]] + window.size[axis]) for axis in range(3)]
        return first, [_start_padded(channel, box, window, workers) for channel in channels]

    rows = map(start_row, product(*map(layout.needed, outer)) if along_row else ())
    for first, readings in rows if folds[0].device == "cpu" else _one_ahead(rows):
        with timings.stage("preprocess"):
            row = [finish() for finish in readings]
        for backend, number, mirrored in product(folds, along_row, flips):
            offset = starts[inner][number] - starts[inner][first[inner]]
            cut = (*[slice(None)] * inner, slice(offset, offset + window.size[inner]))
            patch = tuple(number if axis == inner else first[axis] for axis in range(3))
            views = [np.flip(values[cut], mirrored) for values in row]
            is_done = takes_turns and (number, mirrored) == (along_row[-1], flips[-1])
            take = partial(_take, partial(blender.add, patch, mirrored), backend if is_done else None)
            yield Job(backend, fill=partial(_fill, views), take=take)


def _one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """So that the cores prepare a row while the GPU runs the one before."""
    started = deque[Item]()
    for item in items:
        started.append(item)
        if len(started) > 1:
            yield started.popleft()
    yield from started


def _start_padded(channel: Volume, box: Sequence[range], window: Window, workers: Executor) -> Callable[[], np.ndarray]:
    inside = tuple(slice(max(run.start, 0), min(run.stop, size)) for run, size in zip(box, channel.shape, strict=True))
    widths = [(part.start - run.start, run.stop - part.stop) for part, run in zip(inside, box, strict=True)]
    read = channel.start_reading(inside, workers)
    if not np.any(widths):
        return read
    if window.padding == "constant":
        return lambda: np.pad(read(), widths, constant_values=window.pad_value)
    return lambda: np.pad(read(), widths, window.padding)


def _take(blend: Callable[[np.ndarray], None], resting: Backend | None, output: np.ndarray) -> None:
    blend(output)
    if resting:
        resting.rest()


def _fill(views: Sequence[np.ndarray], lane: Lane) -> None:
    for target, view in zip(lane.input((len(views), *views[0].shape)), views, strict=True):
        target[...] = view
