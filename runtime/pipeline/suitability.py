"""Refuse a scan that is not what the model was made for, instead of returning a plausible wrong mask."""

import numpy as np

from runtime.errors import ModalityError, ScanError
from runtime.model.spec import ModelSpec
from runtime.pipeline.window import sample_voxels
from runtime.scan import Scan

# What a picture's grey levels or percentages end at, and no CT window does.
DISPLAY_MAXIMA = (100, 254, 255, 256)


def check_suitable(scan: Scan, spec: ModelSpec, channel: int = 0) -> None:
    modality = spec.channel_modalities[channel]
    if modality not in ("CT", "MR"):
        return
    if scan.modality not in (None, "OT", modality):
        raise ModalityError(f"the {spec.name} model is for {modality}, but this scan is {scan.modality}")
    if modality == "CT" and scan.units not in (None, "HU"):
        raise ScanError(f"the {spec.name} model needs Hounsfield units, but this scan's are {scan.units}")
    values = sample_voxels(scan.voxels)
    if not values.size:
        raise ScanError("the scan holds no finite values")
    if modality == "CT":
        _check_hounsfield(values, f"the {spec.name} model needs a CT in Hounsfield units, but", scan.modality)
    if modality == "MR" and scan.modality != "MR" and _looks_like_ct(values):
        raise ModalityError(f"the {spec.name} model is for MR, but this scan has air at -1000, like a CT")


def _check_hounsfield(values: np.ndarray, but: str, stated_modality: str | None) -> None:
    # Soft tissue and fat make a narrow peak. Bone, which shares these values when they are right, makes none.
    if _share(values, 850, 1150) > max(0.03, 2 * _share(values, 450, 750)) and _share(values, -900, -100) < 0.02:
        raise ScanError(f"{but} this scan's soft tissue lies near +1000: its intercept was not applied, or it is no CT")
    if _share(values, -np.inf, -1500) > 0.05 and _share(values, -150, 150) < 0.5 * _share(values, -700, -400):
        raise ScanError(f"{but} this scan's soft tissue lies near -1000: its intercept was applied twice")
    if _share(values, -1100, -20) <= 0.005 and not _is_soft_tissue_window(values):
        raise (ScanError if stated_modality == "CT" else ModalityError)(
            f"{but} this scan's values run from {values.min():g} to {values.max():g} with no air or fat below zero:"
            " it is an MRI, or a CT that was rescaled or offset"
        )


def _is_soft_tissue_window(values: np.ndarray) -> bool:
    """Such a window may start above fat. Air and bone then pile up at its two ends."""
    low, high = values.min(), values.max()
    is_window = -20 < low <= 40 and 50 <= high <= 500 and high not in DISPLAY_MAXIMA
    return bool(is_window and _share(values, low, low) > 0.25 and _share(values, high, high) > 0.002)


def _looks_like_ct(values: np.ndarray) -> bool:
    return _share(values, -1100, -900) > 0.1


def _share(values: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))
