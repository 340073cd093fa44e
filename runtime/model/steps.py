"""The steps by which an imported model prepares a scan. Triples follow the array's axes as they are at that step."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.model.checks import is_spacing, require, require_one_of, whole


@dataclass(frozen=True)
class Transpose:
    """As `numpy.transpose`."""

    order: tuple[int, ...]
    kind: str = field(default="transpose", init=False)

    def __post_init__(self) -> None:
        require(whole(*self.order) and sorted(self.order) == [0, 1, 2], f"{self.order} is no order of three axes")


@dataclass(frozen=True)
class Crop:
    """To the box in which any channel is non-zero, or is `above` a value, plus a `margin` of voxels.

    The margin ends with the scan, unless it `overhangs`. The box then grows on both sides to a `multiple` of voxels.
    What it holds beyond the scan is 0.
    """

    above: float | None = None
    margin: tuple[int, ...] = (0, 0, 0)
    overhangs: bool = False
    multiple: tuple[int, ...] = (1, 1, 1)
    kind: str = field(default="crop", init=False)

    def __post_init__(self) -> None:
        require(self.above is None or math.isfinite(self.above), "a crop's threshold must be finite")
        require(len(self.margin) == 3 and whole(*self.margin), "a crop's margin is three whole numbers")
        require(_are_counts(self.multiple), "a crop's multiple is three whole numbers above 0")


@dataclass(frozen=True)
class Pad:
    """With zeros on both sides, to at `least` so many voxels, and then to a `multiple` of them."""

    least: tuple[int, ...] = (1, 1, 1)
    multiple: tuple[int, ...] = (1, 1, 1)
    kind: str = field(default="pad", init=False)

    def __post_init__(self) -> None:
        require(_are_counts(self.least) and _are_counts(self.multiple), "padding takes three whole numbers above 0")


@dataclass(frozen=True)
class Resample:
    """To a `spacing` in mm, with None for an axis that keeps its own. Beyond the volume its edge repeats.

    The two grids share their outer faces (`extent`, as in nnU-Net), the centres of their first and last voxels
    (`corners`, as in SciPy's zoom), or the centre of the first voxel alone (`origin`, as in MONAI). `cubic` splines
    are clipped to the range of their input. An axis that is over `thick_ratio` times as coarse as the finest takes
    the nearest slice, there and back. `truncate` drops fractions from values that were resampled.
    An axis that has a `size` gets that many voxels, whatever their spacing.
    """

    spacing: tuple[float | None, ...]
    align: Literal["extent", "corners", "origin"] = "extent"
    method: Literal["nearest", "linear", "cubic"] = "linear"
    thick_ratio: float | None = None
    truncate: bool = False
    size: tuple[int | None, ...] = (None, None, None)
    kind: str = field(default="resample", init=False)

    def __post_init__(self) -> None:
        require(is_spacing(self.spacing), f"the spacing must be three sizes in mm, not {self.spacing}")
        require_one_of(self.align, ("extent", "corners", "origin"), "alignment")
        require_one_of(self.method, ("nearest", "linear", "cubic"), "interpolation")
        require(self.thick_ratio is None or self.thick_ratio >= 1, "thick_ratio cannot be under 1")
        require(_are_counts(tuple(1 if n is None else n for n in self.size)), f"cannot resize to {self.size} voxels")


@dataclass(frozen=True)
class Intensity:
    """One channel's values: clipped to `low` and `high`, less `centre`, over `scale`.

    Before that, `z-score` brings the scan to a mean of 0 and a deviation of 1, and `range` to run from 0 to 1,
    from its least to its greatest value or between two `percentiles`.
    Only the voxels `within` a region are measured and changed: the channel's `nonzero` ones, or the `body`, which is
    where any channel is non-zero, with its holes filled.
    """

    method: Literal["fixed", "z-score", "range"] = "fixed"
    low: float | None = None
    high: float | None = None
    centre: float = 0.0
    scale: float = 1.0
    within: Literal["all", "nonzero", "body"] = "all"
    percentiles: tuple[float, ...] = (0, 100)

    def __post_init__(self) -> None:
        require_one_of(self.method, ("fixed", "z-score", "range"), "normalisation")
        require_one_of(self.within, ("all", "nonzero", "body"), "region to normalise")
        numbers = (self.low or 0, self.high or 0, self.centre, self.scale)
        require(all(map(math.isfinite, numbers)) and self.scale, "a normalisation needs finite numbers and a scale")
        require(self.low is None or self.high is None or self.low <= self.high, "a window cannot end before it starts")
        are_rising = len(self.percentiles) == 2 and 0 <= self.percentiles[0] < self.percentiles[1] <= 100
        require(are_rising, f"percentiles are two rising numbers from 0 to 100, not {self.percentiles}")


@dataclass(frozen=True)
class Normalise:
    """One rule for each channel. Measured `together`, the channels share their mean and deviation, or their range."""

    channels: tuple[Intensity, ...]
    together: bool = False
    kind: str = field(default="normalise", init=False)


Step = Transpose | Crop | Pad | Resample | Normalise
_STEPS: dict[str, type[Step]] = {step.kind: step for step in (Transpose, Crop, Pad, Resample, Normalise)}


def _are_counts(sizes: tuple[int, ...]) -> bool:
    return len(sizes) == 3 and whole(*sizes) and all(sizes)


def with_tuples(value: Any) -> Any:
    """JSON has only lists."""
    if isinstance(value, dict):
        return {key: with_tuples(item) for key, item in value.items()}
    return tuple(map(with_tuples, value)) if isinstance(value, list | tuple) else value


def step_from_json(fields: dict[str, Any]) -> Step:
    fields = with_tuples(fields)
    if "channels" in fields:
        fields["channels"] = tuple(Intensity(**rule) for rule in fields["channels"])
    return _STEPS[fields.pop("kind")](**fields)
