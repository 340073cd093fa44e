"""From logits on the model's grid to labels on the scan's."""

import numpy as np

from runtime.pipeline.kernels import kernel

_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


@kernel
def find_rows(logits: np.ndarray, threshold: np.float32, found: np.ndarray) -> bool:
    """Mark in `found[z, y]` the rows where a class passes the threshold. False if a logit is not finite."""
    classes, depth, height, width = logits.shape
    bits = logits.view(np.int32)
    largest = np.int32(0)
    for label in range(classes):
        for z in range(depth):
            for y in range(height):
                row, row_bits = logits[label, z, y], bits[label, z, y]
                passes = False
                for x in range(width):
                    passes |= row[x] > threshold
                    largest = max(largest, np.int32(row_bits[x] & _MAGNITUDE))
                found[z, y] |= passes
    return bool(largest < _INFINITY)


def readers_of(index_x: np.ndarray, width: int) -> np.ndarray:
    """Columns a to b - 1 of the logits are read by voxels `[0, a]` to `[1, b]` - 1 of a row. `index_x` must rise."""
    return np.array([np.searchsorted(index_x[:, tap], np.arange(width + 1)) for tap in (-1, 0)])


@kernel
def paint(
    logits: np.ndarray,
    found: np.ndarray,
    threshold: np.float32,
    index_z: np.ndarray,
    weight_z: np.ndarray,
    index_y: np.ndarray,
    weight_y: np.ndarray,
    index_x: np.ndarray,
    weight_x: np.ndarray,
    readers: np.ndarray,
    mask: np.ndarray,
) -> None:
    """Interpolate logits [classes, z, y, x] and write the best class over the threshold into the zeroed `mask`.

    Only the span of each row that can hold the organ is visited. `readers` are those of `index_x`.
    """
    classes, width = logits.shape[0], logits.shape[3]
    row = np.empty(width, np.float32)
    best = np.empty(mask.shape[2], np.float32)
    for z in range(mask.shape[0]):
        for y in range(mask.shape[1]):
            wanted = False
            for a in range(index_z.shape[1]):
                for b in range(index_y.shape[1]):
                    wanted |= found[index_z[z, a], index_y[y, b]]
            if not wanted:
                continue
            for x in range(len(best)):
                best[x] = threshold
            for label in range(classes):
                for x in range(width):
                    row[x] = 0
                for a in range(index_z.shape[1]):
                    for b in range(index_y.shape[1]):
                        weight = weight_z[z, a] * weight_y[y, b]
                        source = logits[label, index_z[z, a], index_y[y, b]]
                        for x in range(width):
                            row[x] += weight * source[x]
                start, stop = width, 0
                for x in range(width):
                    start = min(start, x if row[x] > threshold else width)
                    stop = max(stop, x + 1 if row[x] > threshold else 0)
                for x in range(readers[0, start], readers[1, stop]):
                    value = np.float32(0)
                    for c in range(index_x.shape[1]):
                        value += weight_x[x, c] * row[np.uint64(index_x[x, c])]
                    if value > best[x]:
                        best[x] = value
                        mask[z, y, x] = label + 1
