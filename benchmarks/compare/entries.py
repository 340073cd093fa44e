"""The comparisons. Each entry is held against its table's first."""

import re
from dataclasses import dataclass, field
from typing import NamedTuple

# None drops a recipe's setting, so that it is derived.
PLANAR = dict.fromkeys(("depth", "keep", "patch", "batch"))
SENSOR3D = {"arch": "sensor3d", "context_mm": 9.0}


@dataclass(frozen=True)
class Ours:
    """`changes` are to the comparison's recipe, and `share` is of its budget."""

    title: str
    changes: dict = field(default_factory=dict)
    share: float = 1

    @property
    def run(self):
        return re.sub(r"\W+", "-", self.title.lower()).strip("-")

    def settings(self, recipe):
        changed = recipe | self.changes | {"minutes": recipe["minutes"] * self.share}
        return {name: value for name, value in changed.items() if value is not None}


class NnUNet(NamedTuple):
    """Its entries share one training."""

    title: str
    mirroring: bool
    run: str = "nnu-net"


TABLES = {
    "unets": (
        Ours("Dense-U-Net 3D", {"arch": "dense_unet3d"}),
        # The paper's 50 epochs of 149.
        Ours("Dense-U-Net 3D, denoising first", {"arch": "dense_unet3d", "denoising_share": 1 / 3}),
        Ours("Res-U-Net 3D", {"arch": "res_unet3d"}),
        Ours("U-Net 3D", {"arch": "unet3d"}),
        Ours("Dense-U-Net 2D", {"arch": "dense_unet2d", **PLANAR}),
        Ours("Res-U-Net 2D", {"arch": "res_unet2d", **PLANAR}),
        Ours("U-Net 2D", {"arch": "unet2d", **PLANAR}),
    ),
    "sensor3d": (
        Ours("Sensor3D, d = 9 mm", SENSOR3D),
        Ours("Sensor3D, d = 3 mm", SENSOR3D | {"context_mm": 3.0}),
        Ours("One slice, no context", SENSOR3D | {"depth": 1}),
        Ours("Forward LSTMs only", SENSOR3D | {"recurrence": "forward"}),
        Ours("No LSTMs, slices summed", SENSOR3D | {"recurrence": "none"}),
    ),
    "nnunet": (
        NnUNet("nnU-Net", mirroring=True),
        NnUNet("nnU-Net, no mirroring at test time", mirroring=False),
        Ours("slabseg, half the time", share=0.5),
        Ours("slabseg"),
    ),
}
