"""The scans that a model with several channels takes, brought to one storage order."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from runtime.errors import ScanError
from runtime.model.spec import ModelSpec
from runtime.scan import Scan
from runtime.scan.axes import nearest_axes, reorient

GRID_TOLERANCE_VOXELS = 0.1


def channel_sources(source: Any, spec: ModelSpec) -> list[Any]:
    """One source for each of the model's channels, in its order: from a dict by name, or from a list."""
    names = spec.channel_names
    if isinstance(source, dict):
        return _by_name(source, spec)
    if len(names) == 1:
        return [source]
    if not isinstance(source, list | tuple) or len(source) != len(names):
        raise ScanError(f"the {spec.name} model takes {len(names)} scans, in this order: {', '.join(names)}")
    return list(source)


def aligned(scans: Sequence[Scan], spec: ModelSpec) -> list[Scan]:
    """The first scan stands for them all: it gets the others' files and warnings, and they get its axes."""
    first, others = scans[0], []
    for name, scan in zip(spec.channel_names[1:], scans[1:], strict=True):
        if (voxels := stored_like(scan, first)) is None:
            raise ScanError(
                f"the {name} scan is not on the grid of the {spec.channel_names[0]} scan: its size, spacing, origin or"
                " direction differs, so register and resample it first"
            )
        others.append(replace(scan, voxels=voxels, affine=first.affine, header=None))
    if not others:
        return [first]
    files = tuple(path for scan in scans for path in scan.files)
    warnings = tuple(dict.fromkeys(warning for scan in scans for warning in scan.warnings))
    return [replace(first, files=files, warnings=warnings), *others]


def stored_like(scan: Scan, example: Scan) -> np.ndarray | None:
    """The scan's voxels in the example's axis order, or None if the two grids differ in space."""
    to_example = np.linalg.inv(example.affine) @ scan.affine
    axes = nearest_axes(to_example)
    values = reorient(scan.voxels, axes)
    exact = np.diag([0.0, 0, 0, 1])
    for axis, (stored, flipped) in enumerate(axes):
        exact[2 - axis, 2 - stored] = -1 if flipped else 1
        exact[2 - axis, 3] = values.shape[axis] - 1 if flipped else 0
    drift = np.abs(to_example - exact) @ [*scan.voxels.shape[::-1], 1]
    return values if values.shape == example.voxels.shape and drift.max() <= GRID_TOLERANCE_VOXELS else None


def _by_name(sources: Mapping[Any, Any], spec: ModelSpec) -> list[Any]:
    if set(sources) != set(spec.channel_names):
        given = ", ".join(map(str, sources)) or "none"
        raise ScanError(f"the {spec.name} model takes the channels {', '.join(spec.channel_names)}, not {given}")
    return [sources[name] for name in spec.channel_names]
