"""A finished segmentation, and the ways to save it."""

from dataclasses import dataclass

import numpy as np

from runtime.clean_up import Organ
from runtime.scan import Scan
from runtime.spec import ModelSpec


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`mask` is uint8 with the shape of `scan.voxels`: 0 is background, and `spec.labels[i]` is i + 1.

    `slices` are those that were segmented; the mask is 0 elsewhere. `probabilities`, where asked for,
    are float32 [label - 1, z, y, x], before clean-up. `timings` are seconds by stage.
    """

    scan: Scan
    mask: np.ndarray
    organs: tuple[Organ, ...]
    slices: range
    probabilities: np.ndarray | None
    spec: ModelSpec
    model_sha256: str
    backend: str
    device: str
    precision: str
    timings: dict[str, float]
    warnings: list[str]

    def __repr__(self) -> str:
        return f"Result(model={self.spec.name!r}, volumes_ml={self.volumes_ml}, backend={self.backend!r})"

    @property
    def volumes_ml(self) -> dict[str, float]:
        return {organ.name: organ.voxels * self.scan.voxel_ml for organ in self.organs}
