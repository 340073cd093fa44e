"""The architectures, by name."""

from dataclasses import dataclass
from typing import TypeAlias

from export.networks.layers import Conv
from export.networks.sensor3d import Recurrence, Sensor3D
from export.networks.unet import UNet, Wiring
from runtime.errors import ModelError
from runtime.model.spec import Slabs

Network: TypeAlias = UNet | Sensor3D

_WIRINGS: dict[str, Wiring] = {"unet": "plain", "res_unet": "residual", "dense_unet": "dense"}
ARCHITECTURES = (*(f"{family}{dimensions}" for dimensions in ("3d", "2d") for family in _WIRINGS), "sensor3d")


@dataclass(frozen=True)
class NetworkConfig:
    """`depth` is the slices that one output sees: a U-Net's slab, or Sensor3D's context."""

    arch: str
    width: int
    depth: int
    classes: int = 1
    batch_norm: bool = False
    recurrence: Recurrence = "bidirectional"
    channels: int = 1

    def __post_init__(self) -> None:
        if self.arch not in ARCHITECTURES:
            raise ModelError(f"unknown architecture {self.arch!r}; choose from {', '.join(ARCHITECTURES)}")
        if not all(
            isinstance(size, int) and size > 0 for size in (self.width, self.depth, self.classes, self.channels)
        ):
            raise ModelError("a network's width, depth, classes and channels are positive whole numbers")
        if self.recurrence not in ("bidirectional", "forward", "none"):
            raise ModelError(f"the recurrence is bidirectional, forward or none, not {self.recurrence!r}")
        if self.arch == "sensor3d" and self.depth % 2 == 0:
            raise ModelError(f"Sensor3D's depth, the paper's o, must be odd, not {self.depth}")

    def build(self) -> Network:
        if self.arch == "sensor3d":
            return Sensor3D(
                width=self.width,
                channels=self.channels,
                classes=self.classes,
                context=self.depth,
                batch_norm=self.batch_norm,
                recurrence=self.recurrence,
            )
        return UNet(
            _WIRINGS[self.arch[:-2]],
            width=self.width,
            channels=self.channels,
            classes=self.classes,
            depth=self.depth,
            batch_norm=self.batch_norm,
            planar=self.arch.endswith("2d"),
        )

    def slabs(self, keep: int, context_mm: float | None = None) -> Slabs:
        """The slab plan that yields `keep` slices a run. The halo is the receptive field's radius, rounded up."""
        if self.arch == "sensor3d":
            halo = -(-(34 + 9 * self.depth) // 8) * 8
            return Slabs(keep + self.depth - 1, keep, context_mm, any_depth=True, plane_multiple=8, halo=halo)
        return Slabs(self.depth, keep, context_mm, plane_multiple=16, halo=112)


def fold_batch_norm(network: Network) -> None:
    for module in list(network.modules()):
        if isinstance(module, Conv):
            module.fold()
