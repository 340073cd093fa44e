"""What the pipeline needs to know about a model. It knows slabs, not architectures."""

import math
from dataclasses import dataclass, field
from typing import Any, Literal

from runtime.model.checks import is_spacing, require, whole
from runtime.model.limits import Limits
from runtime.model.patches import Patches
from runtime.model.shortcuts import Shortcuts
from runtime.model.steps import with_tuples

MAX_CHANNELS = 16


@dataclass(frozen=True)
class Normalisation:
    """How intensities become network input.

    `window` clips to [low, high] and scales that to [0, 1]. `percentile` does the same between two
    percentiles of the scan. `clahe` applies the window, then equalises and standardises each slice.
    An imported model has `steps` instead, in its `Patches`.
    """

    method: Literal["window", "percentile", "clahe", "steps"]
    low: float
    high: float

    def __post_init__(self) -> None:
        require(self.method in ("window", "percentile", "clahe", "steps"), f"unknown normalisation {self.method!r}")
        require(-math.inf < self.low < self.high < math.inf, "the normalisation's low must be under its high")
        require(self.method != "percentile" or 0 <= self.low < self.high <= 100, "percentiles run from 0 to 100")


BY_STEPS = Normalisation("steps", 0, 1)


@dataclass(frozen=True)
class Channel:
    """One of the scans that a model takes. Its `modality` is CT, MR, another DICOM code, or `any`."""

    name: str
    modality: str
    normalisation: Normalisation = BY_STEPS

    def __post_init__(self) -> None:
        require(isinstance(self.name, str) and isinstance(self.modality, str), "names must be text")


@dataclass(frozen=True)
class Slabs:
    """The network takes `depth` axial slices and returns the inner `keep`.

    The slices are neighbours, or at least `context_mm` apart. With `any_depth` it also takes shorter
    runs. Planes are padded to `plane_multiple`; `halo` voxels of context make a tile of one exact.
    With `ends_inside`, the last slab moves back to end where the scan does, and so sees few repeats of its edge.
    """

    depth: int
    keep: int
    context_mm: float | None = None
    any_depth: bool = False
    plane_multiple: int = 16
    halo: int = 112
    ends_inside: bool = False

    def __post_init__(self) -> None:
        require(whole(self.depth, self.keep, self.plane_multiple, self.halo), "slab sizes are whole numbers to 4096")
        require(
            0 < self.keep <= self.depth and (self.depth - self.keep) % 2 == 0,
            f"a slab of {self.depth} slices has no inner {self.keep}",
        )
        require(self.plane_multiple and self.halo % self.plane_multiple == 0, "the halo must fit the plane multiple")
        require(self.context_mm is None or 0 < self.context_mm < 1000, "context_mm must be between 0 and 1000")

    @property
    def margin(self) -> int:
        return (self.depth - self.keep) // 2

    def stride(self, slice_mm: float) -> int:
        """Slices from one of a slab's slices to the next, rounded to the more distant."""
        # The tolerance keeps 2.9999 mm slices, as headers round them, at one step per 3 mm.
        return max(1, math.ceil(self.context_mm / slice_mm - 0.02)) if self.context_mm else 1


@dataclass(frozen=True)
class CleanUp:
    """Which 26-connected components of each label stay. Sizes are counted on the scan's grid.

    First, each group of mask values in `largest_of` is taken as one, and keeps only its largest component.
    With `max_gap_mm`, a small component stays only if a chain of others, with no wider gap, joins it to a large one.
    """

    min_voxels: int = 0
    min_ml: float = 0.0
    keep_largest: bool = False
    largest_of: tuple[tuple[int, ...], ...] = ()
    max_gap_mm: float | None = None

    def __post_init__(self) -> None:
        require(self.min_voxels >= 0 and self.min_ml >= 0, "clean-up sizes cannot be negative")
        require(self.max_gap_mm is None or 0 < self.max_gap_mm < 1000, "max_gap_mm must be between 0 and 1000")
        require(len(self.largest_of) <= 256 and all(whole(*g) for g in self.largest_of), "invalid groups to clean up")


@dataclass(frozen=True)
class ModelSpec:
    """`labels[i]` names mask value `values[i]`. `spacing` is (x, y, z) in mm, with None for the scan's own.

    `plane_size`, where set, resizes every slice to that many pixels a side instead. Where there are `channels`,
    `modality` and `normalisation` are the first one's. An imported model has `patches`, which replace its spacing,
    normalisation and slabs.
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
    channels: tuple[Channel, ...] = ()
    label_values: tuple[int, ...] = ()
    patches: Patches | None = None
    shortcuts: Shortcuts = field(default_factory=Shortcuts)

    def __post_init__(self) -> None:
        require(all(isinstance(text, str) for text in (self.name, self.modality, *self.labels)), "names must be text")
        require(0 < len(set(self.labels)) == len(self.labels) < 256, "a model has 1 to 255 differently named labels")
        require(is_spacing(self.spacing), f"the spacing must be three sizes in mm, not {self.spacing}")
        require(not (self.slabs.context_mm and self.spacing[2]), "context_mm needs the scan's own slice spacing")
        require(self.plane_size is None or (whole(self.plane_size) and self.plane_size), "invalid plane_size")
        require(0 < self.threshold < 1, f"the threshold must be between 0 and 1, not {self.threshold}")
        require(not self.limits or len(self.limits.labels) == len(self.labels), "the limits must cover each label")
        require(isinstance(self.timing_only, bool), "timing_only is true or false")
        names, values = self.channel_names, self.values
        require(len(set(names)) == len(names) <= MAX_CHANNELS, f"a model has up to {MAX_CHANNELS} distinct channels")
        are_bytes = whole(*values) and all(0 < value < 256 for value in values)
        require(are_bytes and len(set(values)) == len(values) == len(self.labels), "each label needs a value, 1 to 255")
        if self.patches:
            self.patches.check_against(values, channels=len(names))
        else:
            require(not self.label_values, "only an imported model chooses its labels' values")
            require(all(c.normalisation != BY_STEPS for c in self.inputs), "only an imported model has steps")

    @classmethod
    def imported(
        cls, name: str, labels: dict[int, str], channels: tuple[Channel, ...], patches: Patches, **others: Any
    ) -> "ModelSpec":
        """`labels` names each mask value but 0."""
        require(channels, "a model needs a channel")
        return cls(
            name=name,
            labels=tuple(labels[value] for value in sorted(labels)),
            modality=channels[0].modality,
            spacing=(None, None, None),
            normalisation=BY_STEPS,
            slabs=Slabs(depth=1, keep=1),
            channels=channels,
            label_values=tuple(sorted(labels)),
            patches=patches,
            **others,
        )

    @property
    def values(self) -> tuple[int, ...]:
        return self.label_values or tuple(range(1, len(self.labels) + 1))

    @property
    def inputs(self) -> tuple[Channel, ...]:
        """The channels, of which a model that lists none has one."""
        return self.channels or (Channel(self.modality, self.modality, self.normalisation),)

    @property
    def channel_names(self) -> tuple[str, ...]:
        return tuple(channel.name for channel in self.inputs)

    @property
    def channel_modalities(self) -> tuple[str, ...]:
        return tuple(channel.modality for channel in self.inputs)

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
            "clean_up": CleanUp(**with_tuples(fields.get("clean_up", {}))),
            "limits": Limits.from_json(fields["limits"]) if fields.get("limits") else None,
            "channels": tuple(
                Channel(**channel | {"normalisation": Normalisation(**channel["normalisation"])})
                for channel in fields.get("channels", ())
            ),
            "shortcuts": Shortcuts(**fields.get("shortcuts", {})),
            "label_values": tuple(fields.get("label_values", ())),
            "patches": Patches.from_json(fields["patches"]) if fields.get("patches") else None,
        }
        return cls(**(fields | nested))
