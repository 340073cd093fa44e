"""A bundle's preprocessing as our steps. Each handler's keywords and defaults are its transform's."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch

from export.importers.monai.config import Component
from export.importers.monai.translation import BOOKKEEPING, apply, is_precise, listed, per_axis
from runtime.model.checks import require
from runtime.model.steps import Crop, Intensity, Normalise, Pad, Resample, Step, Transpose

_METHODS: dict[Any, Any] = {
    "bilinear": "linear",
    "trilinear": "linear",
    1: "linear",
    "nearest": "nearest",
    0: "nearest",
}
_READERS = ("nibabelreader", "itkreader", "nrrdreader", "pydicomreader")
LATE_ORIENTATION = (
    "the bundle resamples or pads before it turns a scan to {0}. This model turns first, so that its mask does not"
    " depend on how a file is stored; for files that are not {0}, MONAI's may differ a little"
)


class Preprocessing:
    def __init__(self, transforms: Sequence[Component], channels: int) -> None:
        self.steps: list[Step] = [Transpose((2, 1, 0))]  # MONAI's arrays are [x, y, z].
        self.orientation: str | None = None
        self.notes: list[str] = []
        loaded = [key for each in transforms if each.name == "LoadImaged" for key in listed(each.arguments.get("keys"))]
        self._channels, self._key = channels, "image" if "image" in loaded or not loaded else loaded[0]
        handlers: dict[str, Callable[..., None]] = dict.fromkeys(BOOKKEEPING, self._keep) | {
            "LoadImaged": self._load,
            "Orientationd": self._orient,
            "Spacingd": self._space,
            "Resized": self._resize,
            "CropForegroundd": self._crop,
            "SpatialPadd": self._pad,
            "DivisiblePadd": self._pad_to_multiple,
            "ScaleIntensityRanged": self._scale_range,
            "ScaleIntensityRangePercentilesd": self._scale_percentiles,
            "ScaleIntensityd": self._scale,
            "NormalizeIntensityd": self._standardise,
            "ShiftIntensityd": self._shift,
            "ThresholdIntensityd": self._threshold,
        }
        for transform in transforms:
            apply(transform, handlers, self._key)

    @property
    def resampling(self) -> Resample | None:
        return next((step for step in self.steps if isinstance(step, Resample)), None)

    def _keep(self, dtype: Any = None, **_: object) -> None:
        require(is_precise(dtype), f"a scan that is rounded to {dtype} cannot be imported")

    def _load(self, reader: Any = None, image_only: bool = True, ensure_channel_first: bool = False) -> None:
        name = reader.name if isinstance(reader, Component) and not reader.arguments else reader
        require(name is None or str(name).lower() in _READERS, f"the reader {name} cannot be imported")

    def _orient(self, axcodes: str = "RAS", as_closest_canonical: bool = False) -> None:
        self.orientation = "RAS" if as_closest_canonical else "".join(axcodes).upper()
        if any(isinstance(step, Resample | Pad) for step in self.steps):
            self.notes.append(LATE_ORIENTATION.format(self.orientation))

    def _space(self, pixdim: Any, mode: Any = "bilinear", align_corners: bool = False) -> None:
        """`align_corners` has no effect on where MONAI's samples lie."""
        require(mode in _METHODS, f"the mode {mode} cannot be imported")
        given = listed(pixdim)[:3]
        spacing = tuple(float(mm) if mm > 0 else None for mm in given + given[-1:] * (3 - len(given)))
        self.steps.append(Resample(spacing, align="origin", method=_METHODS[mode]))

    def _resize(self, spatial_size: Any, mode: str = "area", align_corners: bool | None = None) -> None:
        require(mode == "trilinear", f"the mode {mode} cannot be imported, only trilinear")
        size = tuple(int(count) if count and count > 0 else None for count in per_axis(spatial_size))
        self.steps.append(Resample((None, None, None), align="corners" if align_corners else "extent", size=size))

    def _crop(
        self, source_key: str, select_fn: Any = None, margin: Any = 0, allow_smaller: bool = False, k_divisible: Any = 1
    ) -> None:
        require(source_key == self._key, f"it crops by {source_key}, which a new scan does not have")
        above = _threshold_of(select_fn) if select_fn else 0
        self.steps.append(Crop(above, per_axis(margin), overhangs=not allow_smaller, multiple=per_axis(k_divisible)))

    def _pad(self, spatial_size: Any) -> None:
        self.steps.append(Pad(least=tuple(max(count or 1, 1) for count in per_axis(spatial_size))))

    def _pad_to_multiple(self, k: Any) -> None:
        self.steps.append(Pad(multiple=tuple(max(count, 1) for count in per_axis(k))))

    def _scale_range(
        self, a_min: float, a_max: float, b_min: Any = None, b_max: Any = None, clip: bool = False
    ) -> None:
        self._normalise(_mapping((a_min, a_max), b_min, b_max, clip=clip))

    def _scale_percentiles(
        self,
        lower: float,
        upper: float,
        b_min: Any,
        b_max: Any,
        clip: bool = False,
        relative: bool = False,
        channel_wise: bool = False,
    ) -> None:
        if relative:
            b_min, b_max = (b_min + (b_max - b_min) * share / 100 for share in (lower, upper))
        rule = replace(_mapping((0, 1), b_min, b_max, clip=clip), method="range", percentiles=(lower, upper))
        self._normalise(rule, together=not channel_wise)

    def _scale(self, minv: Any = 0.0, maxv: Any = 1.0, factor: float | None = None, channel_wise: bool = False) -> None:
        if minv is None and maxv is None:
            self._normalise(Intensity(scale=1 / (1 + (factor or 0))))
        else:
            self._normalise(
                replace(_mapping((0, 1), minv, maxv, clip=False), method="range"), together=not channel_wise
            )

    def _standardise(
        self, subtrahend: Any = None, divisor: Any = None, nonzero: bool = False, channel_wise: bool = False
    ) -> None:
        require((subtrahend is None) == (divisor is None), "it needs both a subtrahend and a divisor, or neither")
        rule = Intensity(within="nonzero" if nonzero else "all")
        if subtrahend is None:
            return self._normalise(replace(rule, method="z-score"), together=not channel_wise)
        pairs = zip(per_axis(subtrahend, self._channels), per_axis(divisor, self._channels), strict=True)
        self.steps.append(Normalise(tuple(replace(rule, centre=float(m), scale=float(s) or 1) for m, s in pairs)))

    def _shift(self, offset: float) -> None:
        self._normalise(Intensity(centre=-offset))

    def _threshold(self, threshold: float, above: bool = True, cval: float = 0.0) -> None:
        require(cval == threshold, "it can be imported only where it clips, with a cval that equals its threshold")
        self._normalise(Intensity(low=threshold) if above else Intensity(high=threshold))

    def _normalise(self, rule: Intensity, together: bool = False) -> None:
        self.steps.append(Normalise((rule,) * self._channels, together))


def _mapping(source: tuple[float, float], b_min: float | None, b_max: float | None, *, clip: bool) -> Intensity:
    """The straight line from the `source` range to b's, or to 0 and 1 where b lacks an end."""
    start, stop = (0, 1) if b_min is None or b_max is None else (b_min, b_max)
    scale = (source[1] - source[0]) / (stop - start)
    centre = source[0] - start * scale
    require(scale > 0, "both of its ranges must rise")
    low, high = (None if end is None or not clip else centre + end * scale for end in (b_min, b_max))
    return Intensity(low=low, high=high, centre=centre, scale=scale)


def _threshold_of(select: Callable[[torch.Tensor], Any]) -> float:
    """The value above which a function selects voxels, found by halving the range that holds it."""
    low, high = np.float32(-1e6), np.float32(1e6)
    while low < (middle := low / 2 + high / 2) < high:
        low, high = (low, middle) if select(torch.full((1, 1, 1, 1), float(middle))).all() else (middle, high)
    near = np.random.default_rng(0).normal(size=(1, 8, 8, 8)) * np.logspace(-3, 4, 8)
    values = torch.tensor(low + near, dtype=torch.float32)
    is_threshold = abs(low) < 1e5 and np.array_equal(select(values), values > float(low))
    require(is_threshold, "its select_fn can be imported only if it selects the values above a fixed threshold")
    return float(low)
