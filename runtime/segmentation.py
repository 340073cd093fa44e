"""What the pipeline makes and the writers read: a mask, its measurements, and where it came from."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from runtime.caveats import Caveat
from runtime.model.spec import ModelSpec
from runtime.scan import Scan


@dataclass(frozen=True, kw_only=True)
class Organ:
    """One label of a cleaned mask, and the name of the `model` that it belongs to.

    `box` is its bounding box in the mask, or None if it is absent. It is `cut_off` if it touches the edge of the
    view. Clean-up took `removed_voxels` from it, in `removed_components` pieces.
    """

    value: int
    name: str
    model: str
    voxels: int
    components: int
    cut_off: bool
    box: tuple[slice, ...] | None
    removed_voxels: int = 0
    removed_components: int = 0


class Origin(NamedTuple):
    """A model that made part of a mask, the precision that it ran in, and how thick a layer it was unsure of."""

    spec: ModelSpec
    sha256: str
    precision: str
    shell_mm: float | None = None


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Segmentation:
    """`mask` is read-only uint8 with the shape of `scan.voxels`: 0 is background, and each organ has its `value`.

    `slices` are those that were segmented; the mask is 0 elsewhere. `probabilities`, where asked for, are float32
    [organ, z, y, x], before clean-up. `timings` are seconds by stage.

    `reasons` say why the mask is implausible, if it is; they are among the `warnings` too. `doubt` is how near it
    came to that: 1 at a model's limit, and None where no model has limits.
    """

    scan: Scan
    mask: np.ndarray
    organs: tuple[Organ, ...]
    slices: range
    models: tuple[Origin, ...]
    backend: str
    device: str
    timings: dict[str, float]
    warnings: list[str]
    probabilities: np.ndarray | None = None
    reasons: tuple[Caveat, ...] = ()
    doubt: float | None = None

    def __post_init__(self) -> None:
        # An edited mask would no longer match its measurements.
        frozen = self.mask.view()
        frozen.flags.writeable = False
        object.__setattr__(self, "mask", frozen)

    def __repr__(self) -> str:
        name = type(self).__name__
        return f"{name}(model={self.model_name!r}, volumes_ml={self.volumes_ml}, backend={self.backend!r})"

    @property
    def model_name(self) -> str:
        return "+".join(origin.spec.name for origin in self.models)

    @property
    def precision(self) -> str:
        return "+".join(dict.fromkeys(origin.precision for origin in self.models))

    @property
    def volumes_ml(self) -> dict[str, float]:
        voxel_ml = self.scan.voxel_ml
        return {organ.name: organ.voxels * voxel_ml for organ in self.organs}

    @property
    def is_ct(self) -> bool:
        """Whether the voxels are Hounsfield units. Where the scan does not say, its model does."""
        return (self.scan.modality or self.models[0].spec.modality) == "CT"

    @property
    def box(self) -> tuple[slice, ...] | None:
        """The bounding box of all labels together, or None if the mask is empty."""
        axes = zip(*(organ.box for organ in self.organs if organ.box), strict=True)
        return tuple(slice(min(part.start for part in axis), max(part.stop for part in axis)) for axis in axes) or None
