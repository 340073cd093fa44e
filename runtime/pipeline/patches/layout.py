"""Where the patches lie, and the cells into which their edges cut the grid.

A cell lies under the same patches throughout. It is held from the first of them to the last, and then painted, so
memory follows the overlaps that are still open and not the scan.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import numpy as np

from runtime.model.patches import Part, Window
from runtime.pipeline.grid import Taps
from runtime.pipeline.patches.prepare import Prepared, Route
from runtime.pipeline.patches.volumes import Box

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

    def only(self, part: slice) -> "Span":
        """For these of its targets, counted from its first."""
        cells, targets = self.taps.cell[part], range(self.targets.start, self.targets.stop)[part]
        taps = Taps(cells - cells[0, 0], self.taps.weight[part])
        return Span(self.voxels[cells[0, 0] : cells[-1, 1] + 1], self.patches, slice(targets[0], targets.stop), taps)


Cell = tuple[Span, ...]
# A patch is named by its number along each axis.
Patch = tuple[int, ...]


class Layout:
    """A cell holds at most `longest` voxels along each axis. An axis with None is not cut, even at patches' edges."""

    def __init__(self, part: Part, prepared: Prepared, longest: Sequence[int | None]) -> None:
        self._size, self._passes = part.window.size, part.folds * 2 ** len(part.window.mirror)
        self.starts = [patch_starts(part.window, axis, size) for axis, size in enumerate(prepared.shape)]
        self.order = running_order(part.window, prepared.shape)
        self._under: list[list[list[Span]]] = []  # For each axis and patch number, the spans under it.
        for axis, (starts, route) in enumerate(zip(self.starts, prepared.routes, strict=True)):
            size, length = prepared.shape[axis], self._size[axis]
            spans = cut_spans(route, size=size, starts=starts, length=length, longest=longest[axis])
            self._under.append([[span for span in spans if number in span.patches] for number in range(len(starts))])

    @property
    def runs(self) -> int:
        """Of a network, over all folds and mirror images."""
        return self._passes * math.prod(len(self.needed(axis)) for axis in range(3))

    def needed(self, axis: int) -> list[int]:
        """The patch numbers along an axis under which anything is painted."""
        return [number for number, spans in enumerate(self._under[axis]) if spans]

    def cells_under(self, patch: Patch) -> Iterator[Cell]:
        return product(*(under[number] for under, number in zip(self._under, patch, strict=True)))

    def runs_over(self, cell: Cell) -> int:
        return self._passes * math.prod(len(span.patches) for span in cell)

    def overlap(self, cell: Cell, patch: Patch) -> tuple[Box, Box]:
        """The voxels that the two share, as a box of each."""
        in_cell, in_patch = [], []
        for span, starts, number, length in zip(cell, self.starts, patch, self._size, strict=True):
            first, stop = max(span.voxels.start, starts[number]), min(span.voxels.stop, starts[number] + length)
            in_cell.append(slice(first - span.voxels.start, stop - span.voxels.start))
            in_patch.append(slice(first - starts[number], stop - starts[number]))
        return tuple(in_cell), tuple(in_patch)


def running_order(window: Window, shape: Sequence[int]) -> list[int]:
    """The axes, from the one along which patches advance most slowly. That order leaves the least open."""

    def overlapping_share(axis: int) -> float:
        starts = patch_starts(window, axis, shape[axis])
        return (window.size[axis] - (starts[1] - starts[0])) / shape[axis] if starts[1:] else 0

    return sorted(range(3), key=overlapping_share)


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


def cut_spans(route: Route, *, size: int, starts: list[int], length: int, longest: int | None) -> list[Span]:
    """Spans of at most `longest` voxels, which share a voxel where a target lies between two of them."""
    positions = route.positions.clip(0, size - 1)
    low, high = np.floor(positions).astype(np.int64), np.ceil(positions).astype(np.int64)
    share = (positions - low).astype(np.float32)
    first_patch = np.searchsorted(np.add(starts, length), low, "right")
    end_patch = np.searchsorted(starts, high, "right")
    spans, start = [], 0
    for stop in range(1, len(low) + 1):
        patches = range(first_patch[start], end_patch[stop - 1])
        if stop < len(low):
            is_alike = range(first_patch[stop], end_patch[stop]) == patches
            if longest is None or (is_alike and low[stop] - low[start] < longest):
                continue
        voxels, part = range(low[start], high[stop - 1] + 1), slice(start, stop)
        cells = np.stack([low[part], high[part]], axis=1) - voxels.start
        taps = Taps(cells, np.stack([1 - share[part], share[part]], axis=1))
        spans.append(Span(voxels, patches, slice(route.first + start, route.first + stop), taps))
        start = stop
    return spans
