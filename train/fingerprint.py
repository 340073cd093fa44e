"""Settings derived from the data and the machine, so that a run needs none from its user."""

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from export.errors import TrainingError
from export.labelled.dataset import Case, Dataset
from runtime.errors import ScanError
from runtime.model.spec import ModelSpec, Normalisation, Slabs
from runtime.pipeline.suitability import check_suitable
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes
from train.recipe import Recipe

ORGAN_SAMPLES_PER_CASE = 5000
MULTIPLE = 16
# At 16 voxels a side the deepest level is one voxel wide, and taps that larger planes need go untrained.
SMALLEST_PATCH = (16, 32, 32)
AUGMENTATION = {"rotation_degrees": 20, "tilt_degrees": 20, "zoom": 0.15, "noise": 0.04, "coarsen": 1.0}
CT_AUGMENTATION = {"remap": 0.08}
OTHER_AUGMENTATION = {"gamma": 0.3, "gain": 0.2, "bias_field": 0.15}
_ANY_MODEL = ModelSpec("new", ("any",), "any", (None, None, None), Normalisation("window", 0, 1), Slabs(1, 1))


@dataclass(frozen=True)
class Fingerprint:
    """Medians over the cases, in mm along (z, y, x), and the intensities that the labels cover in each channel."""

    spacing: np.ndarray
    extent: np.ndarray
    organ_ranges: list[tuple[float, float]]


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
        scans, mask = read_suitable(dataset, case)
        scan, inside = scans[0], mask > 0
        stored = [axis for axis, _ in nearest_axes(scan.affine)]
        spacings.append(np.take(scan.spacing[::-1], stored))
        extents.append(spacings[-1] * np.take(scan.voxels.shape, stored))
        step = 1 + np.count_nonzero(inside) // ORGAN_SAMPLES_PER_CASE
        organ_values.append(np.stack([channel.voxels[inside][::step] for channel in scans]))
        seen[mask[inside]] = True
    if absent := [name for name, found in zip(dataset.labels.values(), seen[1:], strict=True) if not found]:
        raise TrainingError(f"no training case holds the label {', '.join(absent)}")
    ranges = np.percentile(np.hstack(organ_values), (0.5, 99.5), axis=1).T
    return Fingerprint(np.median(spacings, axis=0), np.median(extents, axis=0), [(low, high) for low, high in ranges])


def read_suitable(dataset: Dataset, case: Case) -> tuple[list[Scan], np.ndarray]:
    """The channels and the mask. Refuses what the trained model would, such as a "CT" not in Hounsfield units."""
    first, mask = dataset.read(case)
    scans = [first, *dataset.read_others(case, first)]
    for scan, modality in zip(scans, dataset.modalities, strict=True):
        try:
            check_suitable(scan, replace(_ANY_MODEL, modality=modality))
        except ScanError as error:
            raise TrainingError(
                f"the case {case.name} is not the {modality} that dataset.json says: {error}"
            ) from error
    return scans, mask


def derive_settings(
    dataset: Dataset, fingerprint: Fingerprint, machine: Machine, chosen: dict[str, Any]
) -> dict[str, Any]:
    """The `chosen` settings, completed."""
    arch = str(chosen.get("arch", Recipe.arch))
    spacing = _affordable_spacing(fingerprint, machine)
    patch = _patch_for_a_whole_scan(fingerprint.extent / spacing)
    if arch == "sensor3d" or arch.endswith("2d"):
        geometry = _slice_geometry(spacing, patch, machine, recurrent=arch == "sensor3d")
        tilts = False
    else:
        geometry = _slab_geometry(spacing, patch, machine, chosen_depth=chosen.get("depth"))
        tilts = spacing.max() < 3 * spacing.min()  # Thick slices would blur.
    augmentation = AUGMENTATION | (CT_AUGMENTATION if "CT" in dataset.modalities else OTHER_AUGMENTATION)
    first, *others = map(_normalisation, dataset.modalities, fingerprint.organ_ranges)
    derived = {
        "name": dataset.folder.resolve().name,
        "width": machine.width,
        "normalisation": first,
        "other_normalisations": others,
        "augmentation": augmentation if tilts else augmentation | {"tilt_degrees": 0},
    }
    return derived | geometry | chosen


def _affordable_spacing(fingerprint: Fingerprint, machine: Machine) -> np.ndarray:
    """The median spacing, with its finest axes coarsened until a median scan fits the machine."""
    spacing = fingerprint.spacing
    while np.prod(fingerprint.extent / spacing) > machine.scan_voxels:
        spacing = np.maximum(spacing, 1.05 * spacing.min())
    return spacing


def _patch_for_a_whole_scan(shape: np.ndarray) -> np.ndarray:
    return np.maximum(np.ceil(0.9 * shape / MULTIPLE) * MULTIPLE, SMALLEST_PATCH)


def _slice_geometry(spacing: np.ndarray, patch: np.ndarray, machine: Machine, *, recurrent: bool) -> dict[str, Any]:
    """Slices are taken as they are, and a plane costs as much as several of a 3D patch's."""
    longest_side = math.isqrt(int(machine.patch_voxels / 16)) // MULTIPLE * MULTIPLE
    plane = np.minimum(patch[1:], longest_side)
    own_slices = np.array([0, *spacing[1:]])
    if not recurrent:
        return _geometry(own_slices, np.array([1, *plane]), machine.step_voxels / 4) | {"keep": 1}
    context = {"keep": 16, "context_mm": 3 * float(spacing[1:].mean())}
    return _geometry(own_slices, np.array([3, *plane]), machine.step_voxels / 2) | context


def _slab_geometry(spacing: np.ndarray, patch: np.ndarray, machine: Machine, *, chosen_depth: object) -> dict[str, Any]:
    patch = patch.copy()
    while patch.prod() > machine.patch_voxels:
        shrinkable_mm = np.where(patch > SMALLEST_PATCH, patch * spacing, 0)
        patch[shrinkable_mm.argmax()] -= MULTIPLE
    depth = chosen_depth if isinstance(chosen_depth, int) else int(patch[0])
    margin = min(4, depth // 8)
    return _geometry(spacing, patch, machine.step_voxels) | {"keep": depth - 2 * margin}


def _geometry(spacing: np.ndarray, patch: np.ndarray, step_voxels: float) -> dict[str, Any]:
    return {
        "spacing": [round(float(mm), 4) for mm in spacing[::-1]],
        "depth": int(patch[0]),
        "patch": [int(size) for size in patch[1:]],
        "batch": int(np.clip(round(step_voxels / patch.prod()), 2, 16)),
    }


def _normalisation(modality: str, organ_range: tuple[float, float]) -> dict[str, Any]:
    if modality != "CT":
        return {"method": "percentile", "low": 0.5, "high": 99.5}
    low, high = organ_range
    margin = max(0.25 * (high - low), 20)  # The network has to see what the organ borders on.
    return {"method": "window", "low": round(low - margin), "high": round(high + margin)}
