"""A convolution's weights and tiling, as the kernels take them."""

import functools
import math
from collections.abc import Sequence
from itertools import product
from typing import Any, NamedTuple

import numpy as np

from runtime.backends.numba import kernels
from runtime.backends.numba.vectors import LANES
from runtime.backends.numba.winograd import POINTS, TAPS, TILE, kernel_to_points
from runtime.backends.numba.workspace import Buffer, Workspace, aligned

# With fewer tiles, taking the weights to the points costs more than it saves.
FEWEST_TILES = 24
MOST_BLOCKS_IN_GROUP = 4
Sizes = Sequence[int]


class Filter(NamedTuple):
    """`weight` is [phase, output, input, z, y, x]. The phases' results interleave, `spread` of them along each axis."""

    weight: np.ndarray
    bias: np.ndarray | None
    padding: Sizes
    strides: Sizes = (1, 1, 1)
    spread: Sizes = (1, 1, 1)

    @classmethod
    def transposed(cls, weight: np.ndarray, bias: np.ndarray | None, padding: Sizes, strides: Sizes) -> "Filter":
        """A transposed convolution is a plain one for each place within its stride.

        Along an axis, output `stride * i + phase` takes input `i - steps` with tap `stride * steps + phase + padding`.
        """
        reaches = -np.floor_divide(np.negative(padding), strides)
        plain = np.zeros((*strides, *weight.shape[1::-1], *(2 * reaches + 1)), np.float32)
        for tap in np.ndindex(weight.shape[2:]):
            steps, phase = np.divmod(np.subtract(tap, padding), strides)
            plain[*phase, :, :, *(reaches - steps)] = weight[:, :, *tap].T
        return cls(plain.reshape(-1, *plain.shape[3:]), bias, reaches.tolist(), spread=strides)


class Convolution:
    """It gives a buffer like `target`, needs `scratch` and `at_points` while it runs, and makes `products`."""

    def __init__(self, source: Buffer, given: Filter, threads: int) -> None:
        self._source, self._weight, (phases, outputs, channels, *taps) = source, given.weight, given.weight.shape
        result = (np.add(source.size, np.multiply(2, given.padding)) - taps) // given.strides + 1
        self.target = Buffer(_triple(result * given.spread), outputs)
        width, tile = self.target.width, _tile(given, result)
        window, is_winograd = tile + taps - 1, bool(tile.max() > 1)
        blocks, points = phases * width // LANES, int(window.prod())
        voxel_strides, group = np.cumprod([width, *self.target.size[:0:-1]])[::-1], min(blocks, MOST_BLOCKS_IN_GROUP)
        self._plan = plan = kernels.Tiling(
            source=_triple(source.size),
            source_width=source.width,
            channels=channels,
            tiles=_triple(-(-result // tile)),
            window=_triple(window),
            step=_triple(tile * given.strides),
            padding=_triple(given.padding),
            tile=_triple(tile),
            result=_triple(result),
            target_strides=_triple(voxel_strides * given.spread),
            batch=_batch(4 * blocks * points * channels * LANES, is_winograd),
            group=group,
            # One more line keeps the rows from sharing a set of the cache.
            read_row=points * source.width + LANES,
            sum_row=(points if is_winograd else 1) * group * LANES + LANES,
        )
        phase_places = np.dot(list(product(*map(range, given.spread))), voxel_strides)
        self._places = np.add.outer(phase_places, range(0, width, LANES)).ravel()
        self._biases = np.zeros(phases * width, np.float32)
        self._biases.reshape(phases, width)[:, :outputs] = 0 if given.bias is None else given.bias
        along_axes = [kernel_to_points() if size == POINTS and is_winograd else np.eye(size) for size in window]
        self._matrix = functools.reduce(np.kron, along_axes).astype(np.float32)
        self.scratch = Buffer((threads,), plan.batch * (plan.read_row + plan.sum_row))
        # Eight times the weights' size, so they are made anew for each patch, in memory that other layers use too.
        self.at_points = Buffer((blocks, points, channels), LANES) if is_winograd else None
        self.products = math.prod(plan.tiles) * blocks * LANES * points * source.width

    def run(self, space: Workspace, *, addend: Buffer | None, target: Buffer) -> None:
        plan, (weights, is_used), scratch = self._plan, self._packed, space.shaped(self.scratch)
        if self.at_points:
            transform = functools.partial(kernels.weights_to_points, weights, plan.channels, self._matrix)
            weights = space.flat(self.at_points)
            space.share_out(len(is_used), lambda _, *part: transform(weights, *part))
        groups = math.ceil(len(is_used) / plan.group)
        given = space.flat(self._source), plan, weights, is_used, self._biases, self._places
        ends = space.flat(addend), space.flat(target)
        pairs = math.ceil(math.prod(plan.tiles) / plan.batch) * groups
        space.share_out(pairs, lambda thread, *part: kernels.convolve(*given, *ends, scratch[thread], *part), groups)

    @functools.cached_property
    def _packed(self) -> tuple[np.ndarray, np.ndarray]:
        """The weights by block, and at which points each block has any. A phase has none at four points in ten."""
        weight, (phases, outputs, channels, *_) = self._weight, self._weight.shape
        del self._weight
        padded = np.pad(weight.reshape(phases, outputs, -1), ((0, 0), (0, self.target.width - outputs), (0, 0)))
        by_block = padded.reshape(len(self._places), LANES, channels, -1)
        ordered = by_block.transpose((0, 2, 3, 1) if self.at_points else (0, 3, 2, 1))
        packed = aligned(ordered.size)
        packed.reshape(ordered.shape)[...] = ordered
        return packed, by_block.any(axis=(1, 2)) @ (self._matrix != 0).T


def _tile(given: Filter, result: np.ndarray) -> np.ndarray:
    """One voxel, where Winograd's method does not apply or pay."""
    taps = given.weight.shape[3:]
    tile = np.where(np.equal(taps, TAPS), TILE, 1)
    applies = set(given.strides) == {1} and set(taps) <= {1, TAPS}
    return tile if applies and math.prod(-(-result // tile)) >= FEWEST_TILES else np.ones_like(tile)


def _batch(weight_bytes: int, is_winograd: bool) -> int:
    """Few tiles stay in the cache, and more of them repay fetching large weights."""
    if not is_winograd:
        return 8 * kernels.ROWS
    return kernels.ROWS * (1 if weight_bytes < 2**20 else 2 if weight_bytes < 2**24 else 6)


def _triple(values: Any) -> kernels.Triple:
    z, y, x = map(int, values)
    return z, y, x
