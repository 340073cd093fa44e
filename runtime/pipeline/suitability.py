"""Refuse a scan that is not what the model was made for, instead of returning a plausible wrong mask."""

import numpy as np

from runtime.errors import ScanError
from runtime.model.spec import ModelSpec
from runtime.pipeline.view import sample_voxels
from runtime.scan import Scan

# What a picture's grey levels or percentages end at, and no CT window does.
DISPLAY_MAXIMA = (100, 254, 255, 256)


def check_suitable(scan: Scan, spec: ModelSpec) -> None:
    if spec.modality not in ("CT", "MR"):
        return
    if scan.modality not in (None, "OT", spec.modality):
        raise ScanError(f"the {spec.name} model is for {spec.modality}, but this scan is {scan.modality}")
    values = sample_voxels(scan.voxels)
    if not values.size:
        raise ScanError("the scan holds no finite values")
    if spec.modality == "CT" and not _could_be_hounsfield(values):
        raise ScanError(
            f"the {spec.name} model needs a CT in Hounsfield units, but this scan's values run from {values.min():g}"
            f" to {values.max():g} with no air or fat below zero: it is an MRI, or a CT that was rescaled or offset"
        )
    if spec.modality == "MR" and scan.modality != "MR" and _share(values, -1100, -900) > 0.1:
        raise ScanError(f"the {spec.name} model is for MR, but this scan has air at -1000, like a CT")


def _could_be_hounsfield(values: np.ndarray) -> bool:
    if _share(values, -1100, -20) > 0.005:
        return True
    # A soft-tissue window may start above fat. Air and bone then pile up at its two ends.
    low, high = values.min(), values.max()
    is_window = -20 < low <= 40 and 50 <= high <= 500 and high not in DISPLAY_MAXIMA
    return bool(is_window and _share(values, low, low) > 0.25 and _share(values, high, high) > 0.002)


def _share(values: np.ndarray, low: float, high: float) -> float:
    return float(np.mean((values >= low) & (values <= high)))
