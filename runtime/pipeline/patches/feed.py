"""Cut the patches out of a prepared scan, in the order that leaves the least open."""

import math
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor
from functools import partial
from itertools import combinations, product

import numpy as np

from runtime.backends.base import Backend, Lane
from runtime.model.patches import Window
from runtime.pipeline.patches.blender import Blender
from runtime.pipeline.patches.volumes import Volume
from runtime.pipeline.schedule import Job, Timings

# From this size, the folds' working memory matters more than the time to take it again for each row.
LARGE_PATCH_VOXELS = 2**19


def patch_jobs(
    channels: Sequence[Volume], window: Window, blender: Blender, folds: Sequence[Backend], timings: Timings
) -> Iterator[Job]:
    """A row of patches is prepared at once, and goes through one fold after another."""
    shape, starts = channels[0].shape, blender.starts
    *outer, inner = sorted(range(3), key=lambda axis: _overlap(starts[axis], window.size[axis]) / shape[axis])
    flips = [axes for count in range(len(window.mirror) + 1) for axes in combinations(window.mirror, count)]
    takes_turns = len(folds) > 1 and math.prod(window.size) >= LARGE_PATCH_VOXELS
    along_row = blender.needed(inner)
    for numbers in product(*map(blender.needed, outer)) if along_row else ():
        first, last = (
            dict(zip((*outer, inner), (*numbers, end), strict=True)) for end in (along_row[0], along_row[-1])
        )
        box = [range(starts[axis][first[axis]], starts[axis][last[axis]] + window.size[axis]) for axis in range(3)]
        with timings.stage("preprocess"):
            row = [_padded(channel, box, window, blender.workers) for channel in channels]
        for backend, number, mirrored in product(folds, along_row, flips):
            offset = starts[inner][number] - box[inner].start
            cut = (*[slice(None)] * inner, slice(offset, offset + window.size[inner]))
            patch = tuple(number if axis == inner else first[axis] for axis in range(3))
            views = [np.flip(values[cut], mirrored) for values in row]
            is_done = takes_turns and (number, mirrored) == (along_row[-1], flips[-1])
            take = partial(_take, partial(blender.add, patch, mirrored), backend if is_done else None)
            yield Job(backend, fill=partial(_fill, views), take=take)


def _overlap(starts: Sequence[int], length: int) -> int:
    return length - (starts[1] - starts[0]) if starts[1:] else 0


def _padded(channel: Volume, box: Sequence[range], window: Window, workers: Executor) -> np.ndarray:
    inside = tuple(slice(max(run.start, 0), min(run.stop, size)) for run, size in zip(box, channel.shape, strict=True))
    widths = [(part.start - run.start, run.stop - part.stop) for part, run in zip(inside, box, strict=True)]
    values = channel.read_in_blocks(inside, workers)
    if not np.any(widths):
        return values
    if window.padding == "constant":
        return np.pad(values, widths, constant_values=window.pad_value)
    return np.pad(values, widths, window.padding)


def _take(blend: Callable[[np.ndarray], None], resting: Backend | None, output: np.ndarray) -> None:
    blend(output)
    if resting:
        resting.rest()


def _fill(views: Sequence[np.ndarray], lane: Lane) -> None:
    for target, view in zip(lane.input((len(views), *views[0].shape)), views, strict=True):
        target[...] = view
