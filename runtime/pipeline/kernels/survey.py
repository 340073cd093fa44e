"""Passes over a slab's logits: are they finite, which rows hold the organ, and where is the network unsure?"""

import math

import numpy as np

from runtime.pipeline.kernels import kernel

UNSURE, CROSSINGS_IN_X, CROSSINGS_IN_Y = range(3)
# The logit of a probability of 0.9.
SURE = np.float32(math.log(9))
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


@kernel
def count_shell(best: np.ndarray, threshold: np.float32, counts: np.ndarray) -> None:
    """Add to `counts[:, y, x]`, for each slice of the best class's logits: is it unsure there, and is the outline?"""
    depth, height, width = best.shape
    for z in range(depth):
        for y in range(height):
            row, above = best[z, y], best[z, max(y - 1, 0)]
            seen = False
            for x in range(width):
                seen |= (row[x] > min(threshold, -SURE)) | (above[x] > threshold)
            if not seen:
                continue
            unsure, across, down, right = (
                counts[UNSURE, y],
                counts[CROSSINGS_IN_X, y],
                counts[CROSSINGS_IN_Y, y],
                row[1:],
            )
            for x in range(width):
                unsure[x] += abs(row[x]) < SURE
            for x in range(width - 1):
                across[x] += (row[x] > threshold) != (right[x] > threshold)
            for x in range(width):
                down[x] += (row[x] > threshold) != (above[x] > threshold)
