"""A finished segmentation, and the ways to save it."""

from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from runtime.errors import SegmentationError
from runtime.pipeline.clean_up import remeasure
from runtime.pipeline.warnings import after_edit
from runtime.segmentation import Segmentation
from runtime.support.files import PathLike
from runtime.writers import save_output

if TYPE_CHECKING:
    import SimpleITK


class Result(Segmentation):
    """Each `save` method writes its file whole or not at all, never over an input, or raises OutputError."""

    @classmethod
    def of(cls, segmentation: Segmentation) -> Self:
        return cls(**vars(segmentation))

    def with_mask(self, mask: ArrayLike) -> Self:
        """A result for a copy of this corrected mask, measured anew and marked as edited."""
        values = np.asarray(mask)
        if values.shape != self.mask.shape or values.dtype.kind not in "buif":
            raise SegmentationError(f"the mask must be numbers of shape {self.mask.shape}, not {values.shape}")
        with np.errstate(invalid="ignore"):
            edited = values.astype(np.uint8, order="C")
        if values.dtype != np.uint8 and not np.array_equal(edited, values):
            raise SegmentationError("the mask holds values that are not whole numbers from 0 to 255")
        # A correction may reach beyond the slices that were segmented.
        beyond = edited[: self.slices.start].any() or edited[self.slices.stop :].any()
        slices = range(len(edited)) if beyond else self.slices
        organs = remeasure(edited, self.organs, slices)
        corrected = replace(self, mask=edited, organs=organs, slices=slices, probabilities=None, reasons=(), doubt=None)
        return replace(corrected, warnings=after_edit(self, corrected))

    def save_as(self, kind: str, path: PathLike) -> None:
        """Any output, by the name of its kind."""
        save_output(self, kind, path)

    def save(self, path: PathLike) -> None:
        """The mask, with the scan's geometry, as .nii.gz, .nii, .nrrd or .mha."""
        self.save_as("mask", path)

    def save_probabilities(self, path: PathLike) -> None:
        """Each label's probability as float32, in the formats of `save`. Several labels make a fourth axis."""
        self.save_as("probabilities", path)

    def save_masked(self, path: PathLike) -> None:
        """The scan inside the mask, in the formats of `save`. Outside it a CT is air, and anything else is 0."""
        self.save_as("masked", path)

    def save_dicom_seg(self, path: PathLike) -> None:
        """A DICOM Segmentation in the source's study. The scan must have been read from DICOM."""
        self.save_as("dicom_seg", path)

    def save_rtstruct(self, path: PathLike) -> None:
        """An RT Structure Set in the source's study. The scan must have been read from DICOM."""
        self.save_as("rtstruct", path)

    def save_mesh(self, path: PathLike) -> None:
        """A .stl of the closed, smoothed surface of all labels together, in LPS millimetres."""
        self.save_as("mesh", path)

    def save_report(self, path: PathLike) -> None:
        """`report()` as a .json."""
        self.save_as("report", path)

    def save_preview(self, path: PathLike) -> None:
        """A .png of the axial, coronal and sagittal planes that hold the most of the mask."""
        self.save_as("preview", path)

    def report(self) -> dict[str, Any]:
        """Measurements, warnings, the model, the backend and timings, with nothing that identifies the patient."""
        from runtime.writers.report import build_report

        return build_report(self)

    def to_simpleitk(self) -> "SimpleITK.Image":
        """A copy of the mask, with the scan's geometry."""
        import SimpleITK

        image = SimpleITK.GetImageFromArray(self.mask)
        image.SetSpacing(self.scan.spacing)
        image.SetOrigin(self.scan.affine[:3, 3].tolist())
        image.SetDirection((self.scan.affine[:3, :3] / self.scan.spacing).ravel().tolist())
        return image
