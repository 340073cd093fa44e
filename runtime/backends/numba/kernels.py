"""The kernels. A tensor is flat, with its channels last and filled up with zeros to whole vectors, or blocks."""

from typing import NamedTuple

import numpy as np

from runtime.backends.numba.vectors import LANES, constant, inner, leaky, load, prefetch, spread, store
from runtime.backends.numba.winograd import from_points, to_points
from runtime.support.compiled import kernel

# Six sums of a vector each, a weight and an input fill AVX2's sixteen registers.
ROWS = 6
Triple = tuple[int, int, int]


class Tiling(NamedTuple):
    """Each of the `tiles` reads a `window` of the input, `step` after the last, and gives a `tile` of the `result`.

    With a tile of one voxel, the products of the window's points are summed. Otherwise it is Winograd's. A `batch` of
    tiles is multiplied at once, for a `group` of the output's blocks. Its rows are `read_row` and `sum_row` floats.
    """

    source: Triple
    source_width: int
    channels: int
    tiles: Triple
    window: Triple
    step: Triple
    padding: Triple
    tile: Triple
    result: Triple
    target_strides: Triple
    batch: int
    group: int
    read_row: int
    sum_row: int


@inner
def _multiply(
    left: np.ndarray,
    left_rows: tuple[int, int],
    right: np.ndarray,
    right_at: int,
    sums: np.ndarray,
    sum_rows: tuple[int, int],
    rows: int,
    depth: int,
    adds: bool,
) -> None:
    """[rows, depth] by [depth, LANES]. The pairs are a first row's place, and the step to the next."""
    (a, step), (at, gap) = left_rows, sum_rows
    for _ in range(0, rows, ROWS):
        s0 = s1 = s2 = s3 = s4 = s5 = constant(0.0)
        if adds:
            s0, s1, s2 = load(sums, at), load(sums, at + gap), load(sums, at + 2 * gap)
            s3, s4, s5 = load(sums, at + 3 * gap), load(sums, at + 4 * gap), load(sums, at + 5 * gap)
        for c in range(depth):
            weights = load(right, right_at + c * LANES)
            s0 = s0 + spread(left, a + c) * weights
            s1 = s1 + spread(left, a + step + c) * weights
            s2 = s2 + spread(left, a + 2 * step + c) * weights
            s3 = s3 + spread(left, a + 3 * step + c) * weights
            s4 = s4 + spread(left, a + 4 * step + c) * weights
            s5 = s5 + spread(left, a + 5 * step + c) * weights
        store(sums, at, s0)
        store(sums, at + gap, s1)
        store(sums, at + 2 * gap, s2)
        store(sums, at + 3 * gap, s3)
        store(sums, at + 4 * gap, s4)
        store(sums, at + 5 * gap, s5)
        a, at = a + ROWS * step, at + ROWS * gap


@inner
def _place(number: int, tiles: Triple, step: Triple) -> Triple:
    row = number // tiles[2]
    return row // tiles[1] * step[0], row % tiles[1] * step[1], number % tiles[2] * step[2]


@inner
def _read_tile(source: np.ndarray, plan: Tiling, number: int, read: np.ndarray, first: int) -> None:
    (depth, height, length), (deep, high, long), width = plan.source, plan.window, plan.source_width
    z0, y0, x0 = _place(number, plan.tiles, plan.step)
    z0, y0, x0 = z0 - plan.padding[0], y0 - plan.padding[1], x0 - plan.padding[2]
    row, ahead, is_winograd = long * width, plan.step[2] * width, plan.tile != (1, 1, 1)
    start, stop = max(-x0, 0) * width, min(length - x0, long) * width
    for z in range(deep):
        for y in range(high):
            at, origin = first + (z * high + y) * row, (((z0 + z) * height + y0 + y) * length + x0) * width
            end = stop if 0 <= z0 + z < depth and 0 <= y0 + y < height else 0
            for i in range(row, row + ahead if end else 0, LANES):
                prefetch(source, origin + i)
            if is_winograd and long > 1 and end - start == row:
                to_points(source, origin, read, at, width)
                continue
            for i in range(0, row, LANES):
                store(read, at + i, load(source, origin + i) if start <= i < end else constant(0.0))
            if is_winograd and long > 1:
                to_points(read, at, read, at, width)
        if is_winograd and high > 1:
            to_points(read, first + z * high * row, read, first + z * high * row, row)
    if is_winograd and deep > 1:
        to_points(read, first, read, first, high * row)


@inner
def _write_tile(
    sums: np.ndarray,
    first: int,
    plan: Tiling,
    number: int,
    biases: np.ndarray,
    places: np.ndarray,
    addend: np.ndarray,
    target: np.ndarray,
) -> None:
    (deep, high, long), (z0, y0, x0) = plan.tile, _place(number, plan.tiles, plan.tile)
    voxel = plan.group * LANES
    row = voxel * (plan.window[2] if long > 1 else 1)
    plane = row * (plan.window[1] if high > 1 else 1)
    if deep > 1:
        from_points(sums, first, plane)
    for z in range(min(deep, plan.result[0] - z0)):
        if high > 1:
            from_points(sums, first + z * plane, row)
        for y in range(min(high, plan.result[1] - y0)):
            at = first + z * plane + y * row
            if long > 1:
                from_points(sums, at, voxel)
            origin = (z0 + z) * plan.target_strides[0] + (y0 + y) * plan.target_strides[1]
            for x in range(min(long, plan.result[2] - x0)):
                for block in range(len(places)):
                    place = origin + (x0 + x) * plan.target_strides[2] + places[block]
                    value = load(sums, at + x * voxel + block * LANES) + load(biases, block * LANES)
                    store(target, place, value + load(addend, place) if len(addend) else value)


@kernel
def convolve(
    source: np.ndarray,
    plan: Tiling,
    weights: np.ndarray,
    is_used: np.ndarray,
    biases: np.ndarray,
    places: np.ndarray,
    addend: np.ndarray,
    target: np.ndarray,
    scratch: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """For these pairs of a batch and a group. `weights` are [block, point, channel, lane], and 0 unless `is_used`.

    `places` are where each block lies in the `target`, from its voxel's start. An `addend` may be empty, or the target.
    """
    (blocks, points), count = is_used.shape, plan.tiles[0] * plan.tiles[1] * plan.tiles[2]
    groups, is_winograd = -(-blocks // plan.group), plan.tile != (1, 1, 1)
    read, sums = scratch, scratch[plan.batch * plan.read_row :]
    for pair in range(start, stop):
        first_tile, first_block = pair // groups * plan.batch, pair % groups * plan.group
        rows, end_block = min(plan.batch, count - first_tile), min(first_block + plan.group, blocks)
        for row in range(rows if pair == start or not first_block else 0):
            _read_tile(source, plan, first_tile + row, read, row * plan.read_row)
        for point in range(points):
            for block in range(first_block, end_block):
                read_rows = point * plan.source_width, plan.read_row
                sum_rows = (point * plan.group * is_winograd + block - first_block) * LANES, plan.sum_row
                at, depth = (block * points + point) * plan.channels * LANES, plan.channels * is_used[block, point]
                _multiply(read, read_rows, weights, at, sums, sum_rows, rows, depth, point > 0 and not is_winograd)
        its_biases, its_places = biases[first_block * LANES :], places[first_block:end_block]
        for row in range(rows):
            _write_tile(sums, row * plan.sum_row, plan, first_tile + row, its_biases, its_places, addend, target)


@kernel
def weights_to_points(
    weights: np.ndarray, channels: int, matrix: np.ndarray, target: np.ndarray, start: int, stop: int
) -> None:
    """These blocks, from [block, channel, tap, lane] to [block, point, channel, lane]. `matrix` is [point, tap]."""
    (points, taps), flat, run = matrix.shape, matrix.ravel(), channels * LANES
    for block in range(start, stop):
        for point in range(0, points, ROWS):
            rows = point * taps, taps
            for channel in range(channels):
                at, place = (block * channels + channel) * taps * LANES, (block * points + point) * run
                _multiply(flat, rows, weights, at, target, (place + channel * LANES, run), ROWS, taps, False)


@kernel
def measure(source: np.ndarray, width: int, run: int, moments: np.ndarray, start: int, stop: int) -> None:
    """For these runs of `run` floats: the first voxel, and the sum and sum of squares of the differences from it."""
    for number in range(start, stop):
        for lane in range(0, width, LANES):
            first, total, squares = load(source, number * run + lane), constant(0.0), constant(0.0)
            for at in range(number * run + lane, min((number + 1) * run, len(source)), width):
                difference = load(source, at) - first
                total, squares = total + difference, squares + difference * difference
            store(moments, 3 * number * width + lane, first)
            store(moments, (3 * number + 1) * width + lane, total)
            store(moments, (3 * number + 2) * width + lane, squares)


@kernel
def rescale(
    source: np.ndarray,
    scale: np.ndarray,
    shift: np.ndarray,
    addend: np.ndarray,
    slope: float,
    target: np.ndarray,
    start: int,
    stop: int,
) -> None:
    """These voxels: scaled and shifted by channel, plus any `addend`, and through a leaky ReLU."""
    width = len(scale)
    for at in range(start * width, stop * width, width):
        for lane in range(0, width, LANES):
            value = load(source, at + lane) * load(scale, lane) + load(shift, lane)
            store(target, at + lane, leaky(value + load(addend, at + lane) if len(addend) else value, constant(slope)))
