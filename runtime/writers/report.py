"""What was measured, and by what. It holds nothing of the source's header or paths, so it can be shared."""

import json
from typing import Any, BinaryIO

from runtime.segmentation import Organ
from runtime.support import software
from runtime.writers.findings import Findings
from runtime.writers.label_table import Code


def build_report(result: Findings) -> dict[str, Any]:
    scan = result.scan
    caveats = [{"code": code, "message": text} for code, text in result.caveats]
    return {
        "software": {"name": software.NAME, "version": software.VERSION},
        "model": {"name": result.model_name, "sha256": result.models[0].sha256},
        "models": [
            {"name": origin.spec.name, "sha256": origin.sha256, "precision": origin.precision}
            for origin in result.models
        ],
        "backend": result.backend,
        "device": result.device,
        "precision": result.precision,
        "scan": {
            "modality": scan.modality,
            "size": list(scan.voxels.shape[::-1]),
            "spacing_mm": list(scan.spacing),
            "slices_segmented": [result.slices.start, result.slices.stop],
        },
        "labels": {organ.name: _label(result, organ) for organ in result.organs},
        "warnings": list(map(str, result.warnings)),
        "caveats": caveats,
        "implausible": bool(result.reasons),
        "reasons": [caveat for caveat in caveats if caveat["message"] in result.reasons],
        "doubt": result.doubt,
        "timings_s": dict(result.timings),
    }


def write_report(result: Findings, file: BinaryIO, _: str) -> None:
    file.write(json.dumps(build_report(result), indent=2).encode() + b"\n")


def _label(result: Findings, organ: Organ) -> dict[str, Any]:
    label, voxel_ml = result.labels[organ.value], result.scan.voxel_ml
    return {
        "value": organ.value,
        "model": organ.model,
        "code": _code(label.code),
        "site": _code(label.site),
        "side": label.side,
        "colour": label.hex_colour,
        "volume_ml": organ.voxels * voxel_ml,
        "voxels": organ.voxels,
        "components": organ.components,
        "mean_intensity": result.mean_intensities[organ.name],
        "cut_off": organ.cut_off,
        "removed_ml": organ.removed_voxels * voxel_ml,
        "removed_components": organ.removed_components,
    }


def _code(code: Code | None) -> dict[str, str] | None:
    return code._asdict() if code else None
