"""The papers' networks with random weights, for timing."""

from dataclasses import replace

import torch

from export.networks import Network, NetworkConfig
from runtime.model.spec import CleanUp, ModelSpec, Normalisation

CARD = "# Untrained model\n\nRandom weights, for timing only. Its masks mean nothing."


def untrained(
    arch: str, width: int | None = None, depth: int | None = None, keep: int | None = None, classes: int = 1
) -> tuple[Network, NetworkConfig, ModelSpec]:
    """By default the paper's size and job: the Dense-U-Net paper's spine, or Sensor3D's liver."""
    labels = tuple(f"class {number + 1}" for number in range(classes))
    sensor = arch == "sensor3d"
    config = NetworkConfig(arch, width or (64 if sensor else 32), depth or (3 if sensor else 8), classes)
    if sensor:
        slabs, normalisation = config.slabs(keep or 16, context_mm=5), Normalisation("clahe", -100, 400)
    else:
        # The paper keeps 4 of 8 slices, and 14 of 16. A 2D network has no margin to drop.
        papers_keep = config.depth if arch.endswith("2d") or config.depth < 3 else {8: 4}.get(config.depth)
        slabs, normalisation = (
            config.slabs(keep or papers_keep or config.depth - 2),
            Normalisation("window", -1024, 1024),
        )
    spec = ModelSpec(f"untrained {arch}", labels, "any", (None, None, None), normalisation, slabs, timing_only=True)
    if sensor:
        spec = replace(spec, plane_size=128, threshold=0.75)
    else:
        spec = replace(spec, threshold=0.9, clean_up=CleanUp(min_voxels=7500))
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return config.build().eval(), config, spec
