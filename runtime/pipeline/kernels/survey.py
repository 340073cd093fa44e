"""One pass over a slab's logits: are they finite, which rows hold the organ, and how sure is the network?"""

import math

import numpy as np

from runtime.pipeline.kernels import kernel

UNSURE, EDGES_IN_X, EDGES_IN_Y = range(3)
# The logit of a probability of 0.9.
SURE = np.float32(math.log(9))
_MAGNITUDE = 0x7FFFFFFF
_INFINITY = 0x7F800000


@kernel
def survey(logits: np.ndarray, threshold: np.float32, found: np.ndarray, counts: np.ndarray) -> bool:
    """False if a logit is not finite. `found[z, y]` marks the rows where a class passes the threshold.

    `counts[z]` gets the slice's voxels whose best class is neither surely in nor surely out, and the steps along x
    and along y that cross the mask's outline.
    """
    classes, depth, height, width = logits.shape
    bits, merged = logits.view(np.int32), np.empty((2, width), np.float32)
    largest, notable = np.int32(0), min(threshold, -SURE)
    for z in range(depth):
        above = merged[0]
        for y in range(height):
            seen = False
            for label in range(classes):
                row, row_bits = logits[label, z, y], bits[label, z, y]
                for x in range(width):
                    seen |= row[x] > notable
                    largest = max(largest, np.int32(row_bits[x] & _MAGNITUDE))
            best = logits[0, z, y]
            if classes > 1:
                for label in range(1, classes):
                    for x in range(width):
                        merged[y % 2, x] = max(best[x], logits[label, z, y, x])
                    best = merged[y % 2]
            if seen:
                unsure, across, passes = np.int32(0), np.int32(0), best[width - 1] > threshold
                right = best[1:]
                for x in range(width - 1):
                    unsure = np.int32(unsure + (abs(best[x]) < SURE))
                    across = np.int32(across + ((best[x] > threshold) != (right[x] > threshold)))
                found[z, y] = passes or across > 0
                counts[z, UNSURE] += unsure + (abs(best[width - 1]) < SURE)
                counts[z, EDGES_IN_X] += across
            if y and (found[z, y] or found[z, y - 1]):
                down = np.int32(0)
                for x in range(width):
                    down = np.int32(down + ((best[x] > threshold) != (above[x] > threshold)))
                counts[z, EDGES_IN_Y] += down
            above = best
    return bool(largest < _INFINITY)
