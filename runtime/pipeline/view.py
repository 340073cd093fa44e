"""The one preprocessing, for the runtime and for training: orient, resample, normalise."""

from collections.abc import Sequence
from copy import copy

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.crop import crop_to_patient
from runtime.pipeline.grid import Grid, Taps, fit_grid
from runtime.pipeline.kernels.clahe import equalise_and_standardise
from runtime.pipeline.kernels.resample import resample
from runtime.pipeline.window import find_window
from runtime.scan import Scan


class ModelView:
    """A scan as a model sees it. Voxels are computed on request; beyond the scan its edge repeats.

    `others` are the further channels, stored like the scan. `window` is the first channel's.
    """

    def __init__(self, scan: Scan, spec: ModelSpec, skip_air: bool = False, others: Sequence[Scan] = ()) -> None:
        self.scan, self.spec = scan, spec
        whole = fit_grid(scan, spec)
        self.grid = crop_to_patient(whole, scan, spec) if skip_air and not others else whole
        self._voxels = [source.voxels for source in (scan, *others)]
        self._windows = [
            find_window(self.grid.oriented(voxels), channel.normalisation, is_mr=channel.modality == "MR")
            for voxels, channel in zip(self._voxels, spec.inputs, strict=True)
        ]
        self.window = self._windows[0]
        self._plane_taps = _plane_taps(self.grid)

    def on(self, grid: Grid) -> "ModelView":
        """The same intensities on another grid."""
        view = copy(self)
        view.grid, view._plane_taps = grid, _plane_taps(grid)
        return view

    def fill(self, out: np.ndarray, slices: range) -> None:
        """Write these slices of the model's grid into the float32 `out[channel, slice, y, x]`, or one channel's."""
        for number, target in enumerate(out if out.ndim == 4 else out[None]):
            self.resample(self._voxels[number], target, slices, self._windows[number])
            if self.spec.inputs[number].normalisation.method == "clahe":
                equalise_and_standardise(target)

    def resample(
        self, volume: np.ndarray, out: np.ndarray, slices: range, window: tuple[float, float] | None = None
    ) -> None:
        """Bring any volume that is stored like the scan, such as its labels, to the model's grid."""
        order = np.argsort([axis.stored for axis in self.grid])
        taps = [self.grid.z.from_scan(slices), *self._plane_taps]
        resample(volume, [taps[axis] for axis in order], out.transpose(order), window)

    def whole(self) -> np.ndarray:
        """[z, y, x], or [channel, z, y, x] where there are several."""
        channels = len(self._voxels)
        volume = np.empty((channels, *self.grid.shape) if channels > 1 else self.grid.shape, np.float32)
        self.fill(volume, range(self.grid.z.size))
        return volume


def _plane_taps(grid: Grid) -> list[Taps]:
    return [axis.from_scan(range(axis.size)) for axis in grid[1:]]
