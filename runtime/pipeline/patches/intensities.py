"""Other tools' normalisations, some of which first measure the scan."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from runtime.model.steps import Intensity, Normalise
from runtime.pipeline.patches.volumes import Box, Volume

LEAST_SPREAD = 1e-8


def normalised(channels: Sequence[Volume], step: Normalise) -> list[Volume]:
    body = _body(channels) if any(rule.within == "body" for rule in step.channels) else None
    volumes = [_Normalised(channel, rule, body) for channel, rule in zip(channels, step.channels, strict=True)]
    for group in [volumes] if step.together else [[volume] for volume in volumes]:
        if group[0].rule.method != "fixed":
            zero, spread = _measure(group)
            for volume in group:
                volume.zero, volume.spread = zero, max(spread, LEAST_SPREAD)
    return list(volumes)


class _Normalised(Volume):
    def __init__(self, source: Volume, rule: Intensity, body: np.ndarray | None) -> None:
        self.source, self.rule, self._body, self.shape = source, rule, body, source.shape
        self.zero, self.spread = 0.0, 1.0

    def region(self, values: np.ndarray, box: Box) -> np.ndarray | None:
        """Which of the source's `values` in this box the rule applies to, if not all."""
        if self.rule.within == "body" and self._body is not None:
            return self._body[box]
        return values != 0 if self.rule.within == "nonzero" else None

    def read(self, box: Box) -> np.ndarray:
        rule, source = self.rule, self.source.read(box)
        region = self.region(source, box)
        values = source if region is None else source.copy()
        if rule.method != "fixed":
            values -= self.zero
            values /= self.spread
        if rule.low is not None or rule.high is not None:
            np.clip(values, rule.low, rule.high, out=values)
        values -= rule.centre
        values /= rule.scale
        return values if region is None else np.where(region, values, source)


def _measure(volumes: Sequence[_Normalised]) -> tuple[float, float]:
    """The mean and deviation, or the least value and the range."""
    if volumes[0].rule.method == "range" and volumes[0].rule.percentiles != (0, 100):
        return _between_percentiles(volumes)
    doubles = (values.astype(np.float64) for values in _measured_values(volumes))
    rows = [(values.size, values.mean(), values.var(), values.min(), values.max()) for values in doubles]
    if not rows:
        return 0.0, 1.0
    counts, means, variances, lows, highs = np.transpose(rows)
    if volumes[0].rule.method == "range":
        return float(lows.min()), float(highs.max() - lows.min())
    mean = float(np.average(means, weights=counts))
    return mean, math.sqrt(np.average(variances + (means - mean) ** 2, weights=counts))


def _between_percentiles(volumes: Sequence[_Normalised]) -> tuple[float, float]:
    """Unlike the other measures, this holds all of the values at once."""
    held, count = np.empty(len(volumes) * math.prod(volumes[0].shape), np.float32), 0
    for values in _measured_values(volumes):
        held[count : count + values.size] = values.ravel("K")
        count += values.size
    low, high = np.percentile(held[:count], volumes[0].rule.percentiles, overwrite_input=True) if count else (0, 1)
    return float(low), float(high - low)


def _measured_values(volumes: Sequence[_Normalised]) -> Iterator[np.ndarray]:
    for volume in volumes:
        for box in volume.chunks():
            values = volume.source.read(box)
            region = volume.region(values, box)
            if region is None or region.any():
                yield values if region is None else values[region]


def _body(channels: Sequence[Volume]) -> np.ndarray:
    """Where any channel is non-zero, and the holes in that."""
    from scipy.ndimage import label

    zero = np.ones([size + 2 for size in channels[0].shape], bool)
    inner = (slice(1, -1),) * 3
    for channel in channels:
        for box in channel.chunks():
            zero[inner][box] &= channel.read(box) == 0
    pieces = label(zero)[0]
    return pieces[inner] != pieces[0, 0, 0]
