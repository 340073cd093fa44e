"""From logits on the model's grid to labels on the scan's."""

from typing import NamedTuple

import numpy as np

from runtime.support.compiled import kernel


class Surveyed(NamedTuple):
    """`logits[class, z, y, x]`, in whose rows `found[z, y]` some class passes the `threshold`."""

    logits: np.ndarray
    found: np.ndarray
    threshold: np.float32


def readers_of(index_x: np.ndarray, width: int) -> np.ndarray:
    """Columns a to b - 1 of the logits are read by voxels `[0, a]` to `[1, b]` - 1 of a row. `index_x` must rise."""
    return np.array([np.searchsorted(index_x[:, tap], np.arange(width + 1)) for tap in (-1, 0)])


@kernel
def paint(
    slab: Surveyed, taps: tuple[tuple[np.ndarray, np.ndarray], ...], readers: np.ndarray, mask: np.ndarray
) -> None:
    """Interpolate with the taps for z, y and x, and write the best class over the threshold into the zeroed `mask`.

    Only the span of each row that can hold the organ is visited. `readers` are those of the taps for x.
    """
    logits, found, threshold = slab
    (index_z, weight_z), (index_y, weight_y), (index_x, weight_x) = taps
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


@kernel
def paint_unscaled(
    slab: Surveyed, planes: np.ndarray, rows: np.ndarray, first_x: int, mirrored: bool, mask: np.ndarray
) -> None:
    """For one class on the scan's own voxels. Each (z of the logits, z of the C-contiguous `mask`) is in `planes`.

    Row y of the mask is row `rows[y]` of the logits from column `first_x` on, reversed if `mirrored`.
    """
    logits, found, threshold = slab
    width = mask.shape[2]
    for plane in range(len(planes)):
        z = planes[plane, 0]
        for y in range(len(rows)):
            if not found[z, rows[y]]:
                continue
            source, target = logits[0, z, rows[y], first_x:], mask[planes[plane, 1], y]
            if mirrored:
                for x in range(width):
                    target[x] = source[np.uint64(width - 1 - x)] > threshold
            else:
                for x in range(width):
                    target[x] = source[x] > threshold
