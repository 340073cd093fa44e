"""What the pipeline needs to know about a model. It knows slabs, not architectures."""

import math
from dataclasses import dataclass
from typing import Any, Literal

from runtime.errors import ModelError
from runtime.model.limits import Limits


def _require(condition: object, message: str) -> None:
    if not condition:
        raise ModelError(message)


def _whole(*values: object) -> bool:
    return all(isinstance(value, int) and 0 <= value <= 4096 for value in values)


@dataclass(frozen=True)
class Normalisation:
    """How intensities become network input.

    `window` clips to [low, high] and scales that to [0, 1]. `percentile` does the same between two
    percentiles of the scan. `clahe` applies the window, then equalises and standardises each slice.
    """

    method: Literal["window", "percentile", "clahe"]
    low: float
    high: float

    def __post_init__(self) -> None:
        _require(self.method in ("window", "percentile", "clahe"), f"unknown normalisation {self.method!r}")
        _require(-math.inf < self.low < self.high < math.inf, "the normalisation's low must be under its high")
        _require(self.method != "percentile" or 0 <= self.low < self.high <= 100, "percentiles run from 0 to 100")


@dataclass(frozen=True)
class Slabs:
    """The network takes `depth` axial slices and returns the inner `keep`.

    The slices are neighbours, or at least `context_mm` apart. With `any_depth` it also takes shorter
    runs. Planes are padded to `plane_multiple`; `halo` voxels of context make a tile of one exact.
    """

    depth: int
    keep: int
    context_mm: float | None = None
    any_depth: bool = False
    plane_multiple: int = 16
    halo: int = 112

    def __post_init__(self) -> None:
        _require(_whole(self.depth, self.keep, self.plane_multiple, self.halo), "slab sizes are whole numbers to 4096")
        _require(
            0 < self.keep <= self.depth and (self.depth - self.keep) % 2 == 0,
            f"a slab of {self.depth} slices has no inner {self.keep}",
        )
        _require(self.plane_multiple and self.halo % self.plane_multiple == 0, "the halo must fit the plane multiple")
        _require(self.context_mm is None or 0 < self.context_mm < 1000, "context_mm must be between 0 and 1000")

    @property
    def margin(self) -> int:
        return (self.depth - self.keep) // 2

    def stride(self, slice_mm: float) -> int:
        """Slices from one of a slab's slices to the next, rounded to the more distant."""
        # The tolerance keeps 2.9999 mm slices, as headers round them, at one step per 3 mm.
        return max(1, math.ceil(self.context_mm / slice_mm - 0.02)) if self.context_mm else 1


@dataclass(frozen=True)
class CleanUp:
    """Which 26-connected components of each label stay. Sizes are counted on the scan's grid."""

    min_voxels: int = 0
    min_ml: float = 0.0
    keep_largest: bool = False

    def __post_init__(self) -> None:
        _require(self.min_voxels >= 0 and self.min_ml >= 0, "clean-up sizes cannot be negative")


@dataclass(frozen=True)
class ModelSpec:
    """`labels[i]` names mask value i + 1. `spacing` is (x, y, z) in mm, with None for the scan's own.

    `plane_size`, where set, resizes every slice to that many pixels a side instead.
    """

    name: str
    labels: tuple[str, ...]
    modality: str
    spacing: tuple[float | None, float | None, float | None]
    normalisation: Normalisation
    slabs: Slabs
    plane_size: int | None = None
    threshold: float = 0.5
    clean_up: CleanUp = CleanUp()
    timing_only: bool = False
    limits: Limits | None = None

    def __post_init__(self) -> None:
        _require(all(isinstance(text, str) for text in (self.name, self.modality, *self.labels)), "names must be text")
        _require(0 < len(set(self.labels)) == len(self.labels) < 256, "a model has 1 to 255 differently named labels")
        _require(
            len(self.spacing) == 3 and all(mm is None or 0 < mm < 1000 for mm in self.spacing),
            f"the spacing must be three sizes in mm, not {self.spacing}",
        )
        _require(not (self.slabs.context_mm and self.spacing[2]), "context_mm needs the scan's own slice spacing")
        _require(self.plane_size is None or (_whole(self.plane_size) and self.plane_size), "invalid plane_size")
        _require(0 < self.threshold < 1, f"the threshold must be between 0 and 1, not {self.threshold}")
        _require(not self.limits or len(self.limits.labels) == len(self.labels), "the limits must cover each label")

    @property
    def values(self) -> tuple[int, ...]:
        return tuple(range(1, len(self.labels) + 1))

    @property
    def channel_names(self) -> tuple[str, ...]:
        return (self.modality,)

    @property
    def channel_modalities(self) -> tuple[str, ...]:
        return (self.modality,)

    @property
    def logit_threshold(self) -> float:
        return math.log(self.threshold / (1 - self.threshold))

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "ModelSpec":
        """The inverse of `dataclasses.asdict`."""
        nested: dict[str, Any] = {
            "labels": tuple(fields["labels"]),
            "spacing": tuple(fields["spacing"]),
            "normalisation": Normalisation(**fields["normalisation"]),
            "slabs": Slabs(**fields["slabs"]),
            "clean_up": CleanUp(**fields.get("clean_up", {})),
            "limits": Limits.from_json(fields["limits"]) if fields.get("limits") else None,
        }
        return cls(**(fields | nested))
