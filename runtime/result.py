"""A finished segmentation, and the ways to save it."""

import io
from collections.abc import Mapping
from dataclasses import fields, replace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike

from runtime.errors import SegmentationError
from runtime.pipeline.clean_up import remeasure
from runtime.pipeline.warnings import after_edit
from runtime.segmentation import Segmentation
from runtime.writers import Target, save_outputs
from runtime.writers.findings import Findings
from runtime.writers.options import OutputOptions

if TYPE_CHECKING:
    import SimpleITK

    from runtime.writers.dicom.uids import Uids


class Result(Findings):
    """Each `save` method takes a path or a binary file object, and raises OutputError if it cannot write.

    A path gets its file whole or not at all, and is never an input's.
    """

    @classmethod
    def of(cls, segmentation: Segmentation) -> Self:
        return cls(**{field.name: getattr(segmentation, field.name) for field in fields(segmentation)})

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

    def with_options(self, options: OutputOptions | None = None, **changes: Any) -> Self:
        """The same result, whose outputs all take these `OutputOptions`, given whole or by keyword."""
        return replace(self, options=replace(options or self.options, **changes))

    def save_all(self, outputs: Mapping[str, Target]) -> None:
        """Several outputs, as kind -> target. None is written unless all pass their checks."""
        save_outputs(self, outputs)

    def save_as(self, kind: str, target: Target, ending: str | None = None) -> None:
        """Any output, by the name of its kind. For a file object, `ending` chooses among the kind's formats."""
        save_outputs(self, {kind: target}, ending)

    def to_bytes(self, kind: str, ending: str | None = None) -> bytes:
        self.save_as(kind, buffer := io.BytesIO(), ending)
        return buffer.getvalue()

    def save(self, path: Target, ending: str | None = None) -> None:
        """The mask, with the scan's geometry, as .nii.gz, .nii, .nrrd, .mha or .mgz."""
        self.save_as("mask", path, ending)

    def save_seg_nrrd(self, path: Target) -> None:
        """The mask with its labels' names, codes and colours, as a .seg.nrrd for 3D Slicer."""
        self.save_as("seg_nrrd", path)

    def save_probabilities(self, path: Target, ending: str | None = None) -> None:
        """Each label's probability as float32, in the formats of `save`. Several labels make a fourth axis."""
        self.save_as("probabilities", path, ending)

    def save_masked(self, path: Target, ending: str | None = None) -> None:
        """The scan inside the mask, in the formats of `save`. Outside it a CT is air, and anything else is 0."""
        self.save_as("masked", path, ending)

    def save_dicom_seg(self, path: Target) -> None:
        """A DICOM Segmentation in the source's study. Every DICOM output needs a scan that was read from DICOM."""
        self.save_as("dicom_seg", path)

    def save_rtstruct(self, path: Target) -> None:
        """An RT Structure Set in the source's study."""
        self.save_as("rtstruct", path)

    def save_dicom_sr(self, path: Target) -> None:
        """A structured report of each volume and mean intensity, which refers to this result's DICOM Segmentation."""
        self.save_as("dicom_sr", path)

    def save_dicom_preview(self, path: Target) -> None:
        """The preview as a secondary capture, which any viewer shows."""
        self.save_as("dicom_preview", path)

    def save_mesh(self, path: Target, ending: str | None = None) -> None:
        """Closed, smooth surfaces: a .stl of all labels together, or a .glb or .3mf with each in its colour."""
        self.save_as("mesh", path, ending)

    def save_meshes(self, path: Target) -> None:
        """A .stl for each label, in LPS millimetres, in a folder or a .zip."""
        self.save_as("meshes", path)

    def save_report(self, path: Target) -> None:
        """`report()` as a .json."""
        self.save_as("report", path)

    def save_preview(self, path: Target) -> None:
        """A .png of three planes and a strip of slices through the mask, with a legend and the warnings."""
        self.save_as("preview", path)

    def dicom_uids(self, kind: str) -> "Uids":
        """The series and instance UIDs of a DICOM output: the same for the same source, models, mask and options."""
        from runtime.writers.dicom.uids import uids_of

        return uids_of(self, kind)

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
        if note := self.header_note:
            image.SetMetaData("ITK_FileNotes", note)
        return image
