"""The one preprocessing, for the runtime and for training: orient, resample, normalise."""

import numpy as np

from runtime.model.spec import ModelSpec
from runtime.pipeline.crop import crop_to_patient
from runtime.pipeline.grid import fit_grid
from runtime.pipeline.kernels.clahe import equalise_and_standardise
from runtime.pipeline.kernels.resample import resample
from runtime.pipeline.window import find_window, sample_voxels  # noqa: F401
from runtime.scan import Scan


class ModelView:
    """A scan as a model sees it. Voxels are computed on request; beyond the scan its edge repeats."""

    def __init__(self, scan: Scan, spec: ModelSpec, skip_air: bool = False) -> None:
        self.scan, self.spec = scan, spec
        whole = fit_grid(scan, spec)
        self.grid = crop_to_patient(whole, scan, spec) if skip_air else whole
        self.window = find_window(self.grid.oriented(scan.voxels), spec.normalisation, is_mr=spec.modality == "MR")
        self._plane_taps = [axis.from_scan(range(axis.size)) for axis in self.grid[1:]]

    def fill(self, out: np.ndarray, slices: range) -> None:
        """Write these slices of the model's grid into the float32 `out[len(slices), height, width]`."""
        self.resample(self.scan.voxels, out, slices, self.window)
        if self.spec.normalisation.method == "clahe":
            equalise_and_standardise(out)

    def resample(
        self, volume: np.ndarray, out: np.ndarray, slices: range, window: tuple[float, float] | None = None
    ) -> None:
        """Bring any volume that is stored like the scan, such as its labels, to the model's grid."""
        order = np.argsort([axis.stored for axis in self.grid])
        taps = [self.grid.z.from_scan(slices), *self._plane_taps]
        resample(volume, [taps[axis] for axis in order], out.transpose(order), window)

    def whole(self) -> np.ndarray:
        volume = np.empty(self.grid.shape, np.float32)
        self.fill(volume, range(self.grid.z.size))
        return volume
