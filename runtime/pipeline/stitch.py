"""Bring slabs of logits back to the scan's grid as they arrive."""

import numpy as np

from runtime.errors import BackendError
from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import Grid, Taps
from runtime.pipeline.kernels.paint import find_rows, paint, readers_of
from runtime.pipeline.kernels.resample import resample


class Stitcher:
    """Writes `mask`, and `probabilities[label - 1]` if given, for the `slices` along the scan's first axis."""

    def __init__(
        self, grid: Grid, spec: ModelSpec, mask: np.ndarray, slices: range, probabilities: np.ndarray | None = None
    ) -> None:
        self._threshold = np.float32(spec.logit_threshold)
        part = slice(slices.start, slices.stop)
        self._mask = grid.oriented(mask[part])
        self._probabilities = [] if probabilities is None else [grid.oriented(p[part]) for p in probabilities]
        self._taps = []
        for axis in grid:
            flipped = slice(len(mask) - slices.stop, len(mask) - slices.start)
            rows = slice(None) if axis.stored else flipped if axis.flipped else part
            self._taps.append(Taps(*(table[rows] for table in axis.to_scan())))
        self._readers = readers_of(self._taps[2].cell, grid.x.size)
        self._previous: np.ndarray | None = None
        self.occupied: set[int] = set()  # The model's slices in which a logit passed the threshold.

    @property
    def wanted(self) -> range:
        """The slices of the model's grid that are needed."""
        index = self._taps[0].cell
        return range(int(index[0, 0]), int(index[-1, -1]) + 1)

    def add(self, kept: range, logits: np.ndarray) -> None:
        """Take logits [classes, z, y, x] whose first slices are `kept`. Slabs come in rising order."""
        index, weight = self._taps[0]
        done = np.flatnonzero(np.isin(index[:, -1], kept, kind="table"))
        first = kept.start
        if index.shape[1] > 1:
            # Scan slices that lie between two slabs need the last slice of the one before.
            if self._previous is not None:
                logits, first = np.concatenate([self._previous, logits], axis=1), first - 1
            self._previous = logits[:, kept[-1] - first, None].copy()
        found = np.zeros(logits.shape[1:3], np.bool_)
        if not find_rows(logits, self._threshold, found):
            raise BackendError("the network returned NaN or infinity, so no mask was made")
        self.occupied.update((first + kept.step * np.flatnonzero(found.any(axis=1))).tolist())
        if not done.size:
            return
        taps = [Taps((index[done] - first) // kept.step, weight[done]), *self._taps[1:]]
        targets = slice(done[0], done[-1] + 1, kept.step)
        paint(logits, found, self._threshold, *taps[0], *taps[1], *taps[2], self._readers, self._mask[targets])
        if self._probabilities:
            _write_probabilities(logits, taps, [volume[targets] for volume in self._probabilities])


def _write_probabilities(logits: np.ndarray, taps: list[Taps], volumes: list[np.ndarray]) -> None:
    """A softmax in which the background's logit is zero: for one class, the sigmoid."""
    values = np.empty((len(volumes), *volumes[0].shape), np.float32)
    for source, target in zip(logits, values, strict=True):
        resample(source, taps, target)
    largest = values.max(axis=0, initial=0)
    np.exp(values - largest, out=values)
    values /= values.sum(axis=0) + np.exp(-largest)
    for volume, value in zip(volumes, values, strict=True):
        volume[...] = value
