"""The intensities that become 0 and 1."""

import math

import numpy as np

from runtime.errors import ScanError
from runtime.model.spec import Normalisation

SAMPLE_VOXELS = 200_000
# No tissue is this many times as bright as the level that a tenth of all tissue passes.
BRIGHTEST_TISSUE = 3
# Air fills over a tenth of a view, and lies within the darkest twentieth of its range.
AIR_SHARE, AIR_LEVELS = 0.1, 0.05


def sample_voxels(volume: np.ndarray) -> np.ndarray:
    """The finite values on a coarse lattice through a volume."""
    step = math.ceil((volume.size / SAMPLE_VOXELS) ** (1 / 3))
    with np.errstate(over="ignore"):
        sample = volume[::step, ::step, ::step].astype(np.float32)
    return sample[np.isfinite(sample)]


def find_window(oriented: np.ndarray, normalisation: Normalisation, *, is_mr: bool = False) -> tuple[float, float]:
    if normalisation.method != "percentile":
        return normalisation.low, normalisation.high
    sample = sample_voxels(oriented)
    if not sample.size:
        raise ScanError("the scan holds no finite values")
    if is_mr:
        sample = _without_markers(_without_padding(sample))
    low = float(np.percentile(sample, normalisation.low))
    # Taken over the brighter voxels alone, so that the amount of air in view does not move it.
    bright = sample[sample > max(low, sample.mean())]
    return low, float(np.percentile(bright, normalisation.high)) if bright.size else low + max(abs(low), 1)


def _without_padding(sample: np.ndarray) -> np.ndarray:
    """Below an MRI's zero lie only ringing and padding, unless it was standardised, which puts its air there."""
    top, negative = np.percentile(sample, 98), sample < 0
    if top <= 0 or not negative.any():
        return sample
    near = AIR_LEVELS * top
    air_is_at_zero = np.mean(np.abs(sample) <= near) > AIR_SHARE
    # A standardised scan's values run on without a break from its air up through zero.
    is_apart = not np.any(negative & (sample > -4 * near) & (sample < -near))
    return sample.clip(min=0) if air_is_at_zero or is_apart else sample


def _without_markers(sample: np.ndarray) -> np.ndarray:
    """A capsule on the skin, or one wild voxel, would otherwise set the scale."""
    low, dark, top = np.percentile(sample, (1, 20, 98))
    # Unless the darkest fifth is air, and the brightest fiftieth is not, there is no telling what is tissue.
    if dark - low >= 2 * AIR_LEVELS * (top - low):
        return sample
    tissue = sample[sample > sample.clip(max=top).mean()]
    return sample[sample <= low + BRIGHTEST_TISSUE * (np.percentile(tissue, 90) - low)]
