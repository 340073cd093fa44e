"""Settings derived from the data and the machine, so that a run needs none from its user."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from export.errors import TrainingError
from export.labelled.dataset import Case, Dataset
from runtime.scan.axes import nearest_axes
from train.recipe import Recipe

ORGAN_SAMPLES_PER_CASE = 5000
AUGMENTATION = {"rotation_degrees": 20, "tilt_degrees": 20, "zoom": 0.15, "noise": 0.04, "coarsen": 1.0}
CT_AUGMENTATION = {"remap": 0.08}
OTHER_AUGMENTATION = {"gamma": 0.3, "gain": 0.2, "bias_field": 0.15}


@dataclass(frozen=True)
class Fingerprint:
    """Medians over the cases, in mm along (z, y, x), and the intensities that the labels cover."""

    spacing: np.ndarray
    extent: np.ndarray
    organ_range: tuple[float, float]


@dataclass(frozen=True)
class Machine:
    """What a device can afford: voxels in a resampled scan, in a patch and in a step, and the network's width."""

    scan_voxels: float
    patch_voxels: float
    step_voxels: float
    width: int

    @classmethod
    def detect(cls) -> "Machine":
        if not torch.cuda.is_available():
            return cls(8e6, 2e5, 4e5, 8)
        # A voxel of a step takes about 2 kB at width 16 (an estimate); fill at most half the card.
        step = min(4e6, torch.cuda.mem_get_info()[1] / 4000)
        return cls(6e7, step / 2, step, 16)


def take_fingerprint(dataset: Dataset, cases: list[Case]) -> Fingerprint:
    """Reads every case, so a faulty one is named here."""
    spacings, extents, organ_values, seen = [], [], [], np.zeros(len(dataset.labels) + 1, bool)
    for case in tqdm(cases, "checking", disable=None):
        scan, mask = dataset.read(case)
        stored = [axis for axis, _ in nearest_axes(scan.affine)]
        spacings.append(np.take(scan.spacing[::-1], stored))
        extents.append(spacings[-1] * np.take(scan.voxels.shape, stored))
        values = scan.voxels[inside := mask > 0]
        organ_values.append(values[:: 1 + len(values) // ORGAN_SAMPLES_PER_CASE].copy())
        seen[mask[inside]] = True
    if absent := [name for name, found in zip(dataset.labels.values(), seen[1:], strict=True) if not found]:
        raise TrainingError(f"no training case holds the label {', '.join(absent)}")
    low, high = np.percentile(np.concatenate(organ_values), (0.5, 99.5))
    return Fingerprint(np.median(spacings, axis=0), np.median(extents, axis=0), (float(low), float(high)))


def derive_settings(
    dataset: Dataset, fingerprint: Fingerprint, machine: Machine, chosen: dict[str, Any]
) -> dict[str, Any]:
    """The `chosen` settings, completed."""
    arch = str(chosen.get("arch", Recipe.arch))
    spacing = fingerprint.spacing.copy()
    while np.prod(fingerprint.extent / spacing) > machine.scan_voxels:
        spacing = np.maximum(spacing, 1.05 * spacing.min())
    shape = fingerprint.extent / spacing
    patch = np.maximum(np.ceil(0.9 * shape / 16), 1) * 16
    # At 16 voxels a side the deepest level is one voxel wide, and taps that larger planes need go untrained.
    patch[1:] = np.maximum(patch[1:], 32)
    if arch == "sensor3d" or arch.endswith("2d"):
        depth = patch[0] = 3 if arch == "sensor3d" else 1
        # Slices are taken as they are, and a plane costs as much as several of a 3D patch's.
        settings: dict[str, Any] = (
            {"keep": 16, "context_mm": 3 * float(spacing[1:].mean())} if depth > 1 else {"keep": 1}
        )
        patch[1:] = np.minimum(patch[1:], 16 * (math.isqrt(int(machine.patch_voxels / 16)) // 16))
        spacing[0], step_voxels, tilt = 0, machine.step_voxels / (2 if depth > 1 else 4), 0
    else:
        while patch.prod() > machine.patch_voxels:
            patch[np.argmax(np.where(patch > (16, 32, 32), patch * spacing, 0))] -= 16
        depth = chosen.get("depth", int(patch[0]))
        settings = {"keep": depth - 2 * min(4, depth // 8)} if isinstance(depth, int) else {}
        step_voxels, tilt = machine.step_voxels, AUGMENTATION["tilt_degrees"] * (spacing.max() < 3 * spacing.min())

    low, high = fingerprint.organ_range
    margin = max(0.25 * (high - low), 20)  # The network has to see what the organ borders on.
    is_ct = dataset.modality == "CT"
    window = {"method": "window", "low": round(low - margin), "high": round(high + margin)}
    settings |= {
        "name": dataset.folder.resolve().name,
        "width": machine.width,
        "spacing": [round(float(mm), 4) for mm in spacing[::-1]],
        "normalisation": window if is_ct else {"method": "percentile", "low": 0.5, "high": 99.5},
        "depth": int(depth),
        "patch": [int(size) for size in patch[1:]],
        "batch": int(np.clip(round(step_voxels / patch.prod()), 2, 16)),
        "augmentation": AUGMENTATION | (CT_AUGMENTATION if is_ct else OTHER_AUGMENTATION) | {"tilt_degrees": tilt},
    }
    return settings | chosen
