"""Where the patches lie, and the cells into which their edges cut the grid.

A cell lies under the same patches throughout. It is held from the first of them to the last, and then painted, so
memory follows the overlaps that are still open and not the scan.
"""

import math
from dataclasses import dataclass

import numpy as np

from runtime.model.patches import Window
from runtime.pipeline.grid import Taps
from runtime.pipeline.patches.prepare import Route

# Far under any weight that matters, yet a product with it is still a normal float32.
LEAST_WEIGHT = 1e-30


@dataclass(frozen=True, eq=False)
class Span:
    """A cell along one axis: the `voxels` that it holds, the `patches` over them, and the `targets` that it paints.

    `taps` lead from each target to two of the held voxels.
    """

    voxels: range
    patches: range
    targets: slice
    taps: Taps


def patch_starts(window: Window, axis: int, size: int) -> list[int]:
    """A patch that is longer than the volume starts before it."""
    length = window.size[axis]
    if size <= length:
        return [-((length - size) // 2)]
    if window.spread == "fixed":
        # The tolerance makes 1 - overlap give MONAI's whole number of voxels.
        step = max(1, int(length * window.step[axis] + 1e-9))
        return [*range(0, size - length, step), size - length]
    gaps = min(math.ceil((size - length) / (length * window.step[axis])), size - length)
    return [round((size - length) / gaps * number) for number in range(gaps + 1)]


def patch_weights(window: Window) -> np.ndarray:
    """float32, of the patch's size."""
    if window.sigma is None:
        return np.ones(window.size, np.float32)
    weights = np.ones((), np.float32)
    for length, sigma in zip(window.size, window.sigma, strict=True):
        middle = (length - 1) / 2 if window.symmetric else length // 2
        curve = np.exp(-0.5 * ((np.arange(length) - middle) / (sigma * length)) ** 2)
        weights = np.multiply.outer(weights, curve.astype(np.float32))
    return np.maximum(weights, max(window.floor, LEAST_WEIGHT), out=weights)


def cut_spans(route: Route, *, size: int, starts: list[int], length: int, longest: int) -> list[Span]:
    """Spans of at most `longest` voxels, which share a voxel where a target lies between two of them."""
    positions = route.positions.clip(0, size - 1)
    low, high = np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64)
    share = (positions - low).astype(np.float32)
    first_patch = np.searchsorted(np.add(starts, length), low, "right")
    end_patch = np.searchsorted(starts, high, "right")
    spans, start = [], 0
    for stop in range(1, len(low) + 1):
        patches = range(first_patch[start], end_patch[start])
        is_alike = stop < len(low) and range(first_patch[stop], end_patch[stop]) == patches
        if is_alike and low[stop] - low[start] < longest:
            continue
        voxels, part = range(low[start], high[stop - 1] + 1), slice(start, stop)
        cells = np.stack([low[part], high[part]], axis=1) - voxels.start
        taps = Taps(cells, np.stack([1 - share[part], share[part]], axis=1))
        spans.append(Span(voxels, patches, slice(route.first + start, route.first + stop), taps))
        start = stop
    return spans
