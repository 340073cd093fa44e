"""A mask that is already in the output folder, as the source of further outputs and measurements."""

from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path

import numpy as np

from runtime.batch.measures import Measures
from runtime.caveats import Caveat
from runtime.errors import SegmentationError
from runtime.pipeline.clean_up import remeasure
from runtime.readers import read_scan
from runtime.result import Result
from runtime.scan import Scan

SCAN_CHANGED = Caveat("scan_changed", "the scan's files have changed since the mask that was corrected was made")


@dataclass(frozen=True, repr=False, kw_only=True)
class StoredMask:
    """It `is_users` if the batch did not write it so, and `needs_measuring` if the latest `measures` are not of it."""

    path: Path
    sha256: str
    measures: Measures | None
    is_users: bool
    needs_measuring: bool
    scan_has_changed: bool

    def result(self, earlier: Result) -> Result:
        """`earlier`, with this mask in place of its own."""
        try:
            mask = read_scan(self.path)
            if self.needs_measuring:
                _check_grid(mask, earlier.scan)
                return self._corrected(earlier.with_mask(mask.voxels))
        except SegmentationError as error:
            advice = "It is kept; move it away to segment the scan again"
            raise SegmentationError(
                f"the mask {self.path.name} was changed and cannot be used: {error}. {advice}"
            ) from error
        voxels = mask.voxels.astype(np.uint8, copy=False)
        return replace(earlier, mask=voxels, organs=remeasure(voxels, earlier.organs, earlier.slices))

    def _corrected(self, result: Result) -> Result:
        if self.scan_has_changed and SCAN_CHANGED not in result.warnings:
            return replace(result, warnings=[*result.warnings, SCAN_CHANGED])
        return result


def _check_grid(mask: Scan, scan: Scan) -> None:
    """Editors round the geometry, so each corner may be off by up to half a voxel."""
    corners = np.array([(*corner, 1) for corner in product(*((0, size - 1) for size in scan.voxels.shape[::-1]))]).T
    moved = np.linalg.solve(scan.affine, mask.affine @ corners) - corners
    if mask.voxels.shape != scan.voxels.shape or np.abs(moved).max() > 0.5:
        raise SegmentationError("it does not lie on the scan's grid")
