"""Blending patches, and choosing each voxel's class. Channels are the last axis throughout."""

import numpy as np

from runtime.backends.shortlist import CLASSES, LISTED, STEPS
from runtime.support.compiled import kernel

_MAGNITUDE = 0x7FFFFFFF
_EXACT_IN_FLOAT32 = 2**24


@kernel
def _as_float(value: float) -> np.float32:
    """A uint16 holds the upper half of a float32, which is a bf16."""
    if isinstance(value, np.uint16):
        return np.uint32(np.uint32(value) << 16).view(np.float32)
    return np.float32(value)


@kernel
def blend(output: np.ndarray, weights: np.ndarray, places: np.ndarray, mean: np.ndarray, total: np.ndarray) -> None:
    """Take a network's `output` into a cell's weighted `mean`, whose weights so far sum to `total`.

    Each axis has a row of `places`: the first voxel in the cell, the count, the first in the patch, the first in the
    output, and the step there, which is -1 if it is mirrored.
    """
    (cell_z, depth, patch_z, out_z, step_z), (cell_y, height, patch_y, out_y, step_y) = places[0], places[1]
    cell_x, width, patch_x, out_x, step_x = places[2]
    channels = np.uint64(mean.shape[3])
    for z in range(depth):
        for y in range(height):
            source = output[out_z + step_z * z, out_y + step_y * y]
            target, sums = mean[cell_z + z, cell_y + y, cell_x:], total[cell_z + z, cell_y + y, cell_x:]
            row_weights = weights[patch_z + z, patch_y + y, patch_x:]
            for x in range(np.uint64(width)):
                sums[x] += row_weights[x]
                share = row_weights[x] / sums[x]
                column = np.uint64(out_x + step_x * np.int64(x))
                for c in range(channels):
                    target[x, c] += share * (_as_float(source[column, c]) - target[x, c])


@kernel
def unlist(shortlists: np.ndarray, logits: np.ndarray) -> None:
    """Every class's logit. All are NaN where one was, or where one was too large to list."""
    classes = logits.shape[3]
    for z in range(logits.shape[0]):
        for y in range(logits.shape[1]):
            source, target = shortlists[z, y], logits[z, y]
            for x in range(len(target)):
                best, last = source[x, 0], source[x, LISTED - 1]
                is_exact = best < _EXACT_IN_FLOAT32 and last > -_EXACT_IN_FLOAT32 and np.isfinite(source[x, LISTED])
                rest = np.float32(np.floor(last / CLASSES) / STEPS if is_exact else np.nan)
                for c in range(np.uint64(classes)):
                    target[x, c] = rest
                for place in range(LISTED - 1 if is_exact else 0):
                    steps, number = divmod(np.int32(source[x, place]), CLASSES)
                    target[x, min(number, classes - 1)] = steps / STEPS


@kernel
def peak(values: np.ndarray) -> np.float32:
    """The largest magnitude in a flat float32 array, and NaN if it holds one."""
    bits, largest = values.view(np.int32), np.int32(0)
    for i in range(len(bits)):
        largest = max(largest, np.int32(bits[i] & _MAGNITUDE))
    return np.int32(largest).view(np.float32)


@kernel
def to_levels(values: np.ndarray, per_unit: np.float32, levels: np.ndarray) -> None:
    for i in range(len(values)):
        levels[i] = np.int32(np.rint(values[i] * per_unit))


@kernel
def from_levels(levels: np.ndarray, step: np.float32, values: np.ndarray) -> None:
    for i in range(len(values)):
        values[i] = np.float32(levels[i]) * step


@kernel
def choose_between(
    scores: np.ndarray,
    winners: np.ndarray,
    threshold: np.float32,
    cell_z: np.ndarray,
    weight_z: np.ndarray,
    cell_y: np.ndarray,
    weight_y: np.ndarray,
    cell_x: np.ndarray,
    weight_x: np.ndarray,
    chosen: np.ndarray,
) -> None:
    """The class that wins among linearly interpolated `scores`, given the `winners` on the scores' own grid.

    With a `threshold` of NaN the best class wins. Otherwise the last one over it does, or else the count of classes.
    Where all eight neighbours agree their class wins between them too, so only borders are interpolated.
    """
    classes, width = np.uint64(scores.shape[3]), scores.shape[2]
    agreed = np.empty(width, np.int32)
    is_mixed = np.empty(width, np.bool_)
    row = np.empty((width, scores.shape[3]), np.float32)
    for z in range(chosen.shape[0]):
        z0, z1 = cell_z[z]
        for y in range(chosen.shape[1]):
            y0, y1 = cell_y[y]
            a, b, c, d = winners[z0, y0], winners[z0, y1], winners[z1, y0], winners[z1, y1]
            for x in range(width):
                agreed[x] = a[x] if (a[x] == b[x]) & (a[x] == c[x]) & (a[x] == d[x]) else -1
                is_mixed[x] = False
            wa, wb = weight_z[z, 0] * weight_y[y, 0], weight_z[z, 0] * weight_y[y, 1]
            wc, wd = weight_z[z, 1] * weight_y[y, 0], weight_z[z, 1] * weight_y[y, 1]
            sa, sb, sc, sd = scores[z0, y0], scores[z0, y1], scores[z1, y0], scores[z1, y1]
            for x in range(chosen.shape[2]):
                x0, x1 = np.uint64(cell_x[x, 0]), np.uint64(cell_x[x, 1])
                if agreed[x0] >= 0 and agreed[x0] == agreed[x1]:
                    chosen[z, y, x] = agreed[x0]
                    continue
                for at in (x0, x1):
                    if not is_mixed[at]:
                        is_mixed[at] = True
                        for k in range(classes):
                            row[at, k] = wa * sa[at, k] + wb * sb[at, k] + wc * sc[at, k] + wd * sd[at, k]
                best, winner = np.float32(-np.inf), classes
                for k in range(classes):
                    score = weight_x[x, 0] * row[x0, k] + weight_x[x, 1] * row[x1, k]
                    if score > (best if np.isnan(threshold) else threshold):
                        best, winner = score, np.uint64(k)
                chosen[z, y, x] = winner
