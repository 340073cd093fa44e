"""Orientation, resampling and windowing in one pass over the scan."""

from collections.abc import Sequence

import numpy as np

from runtime.pipeline.grid import Taps
from runtime.support.compiled import kernel


def resample(
    volume: np.ndarray, taps: Sequence[Taps], out: np.ndarray, window: tuple[float, float] | None = None
) -> None:
    """Fill the float32 `out` from the C-contiguous `volume`, with one `Taps` for each of its axes.

    A `window` clips before averaging and scales to [0, 1], so a scan that was saved clipped gives the
    same values. NaN counts as the window's low end.
    """
    low, high = window or (-np.inf, np.inf)
    zero, scale = (low, 1 / (high - low)) if window else (0, 1)
    source = volume.view()
    source.flags.writeable = False  # One compiled version serves read-only and writable scans.
    (index_0, weight_0), (index_1, weight_1), (index_2, weight_2) = taps
    target = out if out.flags.c_contiguous else np.empty(out.shape, np.float32)
    first, last = int(index_2.min()), int(index_2.max())
    steps = np.diff(index_2[:, 0])
    copies = index_2.shape[1] == 1 and len(steps) == last - first
    direction = 0 if not copies else 1 if (steps == 1).all() else -1 if (steps == -1).all() else 0
    _resample(
        source, index_0, weight_0, index_1, weight_1, (index_2 - first).astype(np.uint32), weight_2,
        first, last + 1, direction, np.array([low, high, zero, scale], np.float32), target,
    )  # fmt: skip
    if target is not out:
        out[...] = target


@kernel
def _clip(stored: float, low: np.float32, high: np.float32) -> np.float32:
    value = np.float32(stored)
    value = value if value > low else low
    return value if value < high else high


@kernel
def _resample(
    volume: np.ndarray,
    index_0: np.ndarray,
    weight_0: np.ndarray,
    index_1: np.ndarray,
    weight_1: np.ndarray,
    index_2: np.ndarray,
    weight_2: np.ndarray,
    start: int,
    stop: int,
    direction: int,
    window: np.ndarray,
    out: np.ndarray,
) -> None:
    low, high, zero, scale = window[0], window[1], window[2], window[3]
    width = stop - start
    row = np.empty(width, np.float32)
    copies = direction != 0 and index_0.shape[1] == index_1.shape[1] == 1
    for i in range(out.shape[0]):
        for j in range(out.shape[1]):
            target = out[i, j]
            if copies:
                source = volume[index_0[i, 0], index_1[j, 0], start:stop]
                if direction > 0:
                    for k in range(width):
                        target[k] = (_clip(source[k], low, high) - zero) * scale
                else:
                    for k in range(width):
                        target[k] = (_clip(source[np.uint64(width - 1 - k)], low, high) - zero) * scale
                continue
            for k in range(width):
                row[k] = 0
            for a in range(index_0.shape[1]):
                for b in range(index_1.shape[1]):
                    weight = weight_0[i, a] * weight_1[j, b]
                    if weight == 0:
                        continue
                    source = volume[index_0[i, a], index_1[j, b], start:stop]
                    for k in range(width):
                        row[k] += weight * (_clip(source[k], low, high) - zero)
            # The first two branches are the third one without a gather, so that they vectorise.
            if direction > 0:
                for k in range(width):
                    target[k] = row[k] * scale
            elif direction < 0:
                for k in range(width):
                    target[k] = row[np.uint64(width - 1 - k)] * scale
            else:
                for k in range(len(target)):
                    total = np.float32(0)
                    for c in range(index_2.shape[1]):
                        total += weight_2[k, c] * row[index_2[k, c]]
                    target[k] = total * scale
