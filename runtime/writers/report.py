"""What was measured, and by what. It holds nothing of the source's header or paths, so it can be shared."""

import json
from typing import Any

import numpy as np

from runtime.segmentation import Organ, Segmentation
from runtime.support import software
from runtime.support.files import PathLike, atomic_output


def build_report(result: Segmentation) -> dict[str, Any]:
    scan, volumes = result.scan, result.volumes_ml
    return {
        "software": {"name": software.NAME, "version": software.VERSION},
        "model": {"name": result.model_name, "sha256": result.models[0].sha256},
        "backend": result.backend,
        "device": result.device,
        "precision": result.precision,
        "scan": {
            "modality": scan.modality,
            "size": list(scan.voxels.shape[::-1]),
            "spacing_mm": list(scan.spacing),
            "slices_segmented": [result.slices.start, result.slices.stop],
        },
        "labels": {
            organ.name: {
                "value": organ.value,
                "volume_ml": volumes[organ.name],
                "voxels": organ.voxels,
                "components": organ.components,
                "mean_intensity": _mean_intensity(result, organ),
                "cut_off": organ.cut_off,
            }
            for organ in result.organs
        },
        "warnings": list(result.warnings),
        "timings_s": dict(result.timings),
    }


def write_report(result: Segmentation, path: PathLike) -> None:
    with atomic_output(path, result.scan.files) as partial:
        partial.write_text(json.dumps(build_report(result), indent=2) + "\n", encoding="utf-8")


def _mean_intensity(result: Segmentation, organ: Organ) -> float | None:
    if organ.box is None or result.scan.blank:
        return None
    values = result.scan.voxels[organ.box][result.mask[organ.box] == organ.value]
    values = values[np.isfinite(values)]
    return float(values.mean(dtype=np.float64)) if values.size else None
