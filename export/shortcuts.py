"""Trying the runtime's shortcuts on real scans, and keeping those that leave every mask the same."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
from scipy.ndimage import label, zoom

from export.labelled.metrics import mean_dice
from runtime.backends.base import Backend
from runtime.model.shortcuts import Shortcuts
from runtime.model.spec import ModelSpec
from runtime.pipeline.grid import fit_grid
from runtime.pipeline.run import segment_scan
from runtime.pipeline.shortcuts import MIN_PLANE_TO_LOCATE
from runtime.scan import Scan

MIN_AGREEMENT = 0.995
# Slices that are thinner than this share of a model's pixels show it nothing more.
THINNEST_SHARE_OF_PIXEL = 0.6


def try_shortcuts(spec: ModelSpec, backend: Backend, scans: Sequence[Scan]) -> tuple[Shortcuts, str]:
    """Those that suit this kind of model, and hold together on every scan that they apply to; and the evidence."""
    if spec.spacing[0] is None or spec.channels[1:]:
        return Shortcuts(), "no shortcut suits this model"
    kept, verdicts = Shortcuts(), []
    for name, change, suited in _candidates(spec, scans):
        trying = replace(kept, **change)
        agreements = [_agreement(scan, replace(spec, shortcuts=trying), backend) for scan in suited]
        if not agreements:
            verdicts.append(f"{name} was not tried: no scan is large enough to need it")
            continue
        kept = trying if min(agreements) >= MIN_AGREEMENT else kept
        verdicts.append(
            f"{name} is {'kept' if kept is trying else 'dropped'}: on {len(agreements)} case(s) the masks agree to a"
            f" Dice of {min(agreements):.4f} or more"
        )
    return kept, "\n".join(verdicts)


def _candidates(spec: ModelSpec, scans: Sequence[Scan]) -> Iterator[tuple[str, dict[str, Any], Iterable[Scan]]]:
    """Each one's name, its setting, and the scans to try it on."""
    assert spec.spacing[0]
    if spec.spacing[2]:
        wide = (scan for scan in scans if np.prod(fit_grid(scan, spec).shape[1:]) >= MIN_PLANE_TO_LOCATE)
        yield "locating the organ first", {"locate": True}, wide
        return
    thinnest_mm = round(THINNEST_SHARE_OF_PIXEL * spec.spacing[0], 2)

    def thin() -> Iterator[Scan]:
        return (_with_thin_slices(scan, spec, thinnest_mm / 2) for scan in scans)

    yield f"averaging slices up to {thinnest_mm} mm", {"thinnest_mm": thinnest_mm}, thin()
    if spec.slabs.context_mm and spec.clean_up.keep_largest:
        yield "locating the organ first", {"locate": True}, chain(scans, thin())


def _agreement(scan: Scan, spec: ModelSpec, backend: Backend) -> float:
    """Zero if a whole piece is lost."""
    short, whole = (segment_scan(scan, spec, backend, skip_empty=skip).mask for skip in (True, False))
    pieces, count = label(whole, np.ones((3, 3, 3)))
    return mean_dice(short, whole, len(spec.labels)) if np.count_nonzero(np.unique(pieces[short > 0])) == count else 0


def _with_thin_slices(scan: Scan, spec: ModelSpec, most_mm: float) -> Scan:
    """Labelled sets seldom hold thin slices, so thicker ones are interpolated."""
    axis = fit_grid(scan, spec).z
    factors = np.ones(3)
    factors[axis.stored] = np.ceil(axis.mm / most_mm)
    voxels = zoom(scan.voxels, factors, order=1, grid_mode=True, mode="nearest")
    return Scan(voxels, scan.affine @ np.diag([*1 / factors[::-1], 1]))
