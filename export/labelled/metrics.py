"""Agreement between two boolean masks. Two empty masks agree; a distance to an empty mask is undefined (NaN)."""

import math

import numpy as np
from scipy.ndimage import binary_erosion, find_objects
from scipy.spatial import KDTree

SURFACE_TOLERANCE_MM = 2.0


def dice(predicted: np.ndarray, truth: np.ndarray) -> float:
    total = np.count_nonzero(predicted) + np.count_nonzero(truth)
    return float(2 * np.count_nonzero(predicted & truth) / total) if total else 1.0


def volume_error_percent(predicted: np.ndarray, truth: np.ndarray) -> float:
    """Negative for a mask that is too small. Undefined for a mask where there should be none."""
    found, expected = np.count_nonzero(predicted), np.count_nonzero(truth)
    if not expected:
        return math.nan if found else 0.0
    return float(100 * (found - expected) / expected)


def roc_area(scores: np.ndarray, truth: np.ndarray) -> float:
    """The chance that a voxel of the organ outscores one outside it, with ties counting half."""
    inside, outside = np.sort(scores[truth]), scores[~truth]
    if not inside.size or not outside.size:
        return math.nan
    outside.sort()
    beaten = sum(np.searchsorted(outside, inside, side).sum() for side in ("left", "right"))
    return float(beaten / 2 / inside.size / outside.size)


def distances(
    predicted: np.ndarray, truth: np.ndarray, affine: np.ndarray, tolerance_mm: float = SURFACE_TOLERANCE_MM
) -> dict[str, float]:
    """A mask's surface is its voxels with a face on the background. Distances run between voxel centres."""
    if not (predicted.any() and truth.any()):
        agree = not (predicted.any() or truth.any())
        distance = 0.0 if agree else math.nan
        return {"average_hausdorff_mm": distance, "hd95_mm": distance, "surface_dice": float(agree)}
    box = find_objects((predicted | truth).view(np.uint8))[0]
    masks = predicted[box], truth[box]

    def points(mask: np.ndarray) -> np.ndarray:
        return np.argwhere(mask)[:, ::-1] @ affine[:3, :3].T

    surfaces = [KDTree(points(mask & ~binary_erosion(mask))) for mask in masks]
    means, gaps = [], []
    for own, other in ((0, 1), (1, 0)):
        means.append(surfaces[other].query(points(masks[own] & ~masks[other]))[0].sum() / masks[own].sum())
        gaps.append(surfaces[other].query(surfaces[own].data)[0])
    return {
        "average_hausdorff_mm": float(np.mean(means)),
        "hd95_mm": float(max(np.percentile(gap, 95) for gap in gaps)),
        # The margin keeps a gap of exactly the tolerance inside it, however the header rounds.
        "surface_dice": float(np.mean(np.concatenate(gaps) <= tolerance_mm + 1e-4)),
    }


def all_metrics(
    predicted: np.ndarray,
    truth: np.ndarray,
    affine: np.ndarray,
    slice_axis: int = 0,
    probability: np.ndarray | None = None,
    tolerance_mm: float = SURFACE_TOLERANCE_MM,
) -> dict[str, float]:
    """`dice_organ_slices` counts only the slices, along `slice_axis`, from the true organ's first to its last."""
    score = dice(predicted, truth)
    held = np.flatnonzero(truth.any(axis=tuple(axis for axis in range(3) if axis != slice_axis)))
    organ = (*[slice(None)] * slice_axis, slice(held[0], held[-1] + 1) if held.size else slice(0))
    return {
        "dice": score,
        "dice_organ_slices": dice(predicted[organ], truth[organ]) if held.size else math.nan,
        "iou": score / (2 - score),
        "voe": 1 - score / (2 - score),
        "accuracy": float(np.count_nonzero(predicted == truth) / truth.size),
        "roc_area": roc_area(predicted if probability is None else probability, truth),
        **distances(predicted, truth, affine, tolerance_mm),
        "volume_error_percent": volume_error_percent(predicted, truth),
    }


def mean_dice(predicted: np.ndarray, truth: np.ndarray, classes: int) -> float:
    """Of two label masks, over the classes."""
    return float(np.mean([dice(predicted == value, truth == value) for value in range(1, classes + 1)]))
