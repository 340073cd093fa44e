"""A finished segmentation, and the ways to save it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from runtime.clean_up import Organ
from runtime.errors import OutputError
from runtime.files import PathLike
from runtime.scan import Scan
from runtime.spec import ModelSpec

if TYPE_CHECKING:
    import SimpleITK

MASKED_OUT_HU = -1024


@dataclass(frozen=True, eq=False, repr=False)
class Result:
    """`mask` is uint8 with the shape of `scan.voxels`: 0 is background, and `spec.labels[i]` is i + 1.

    `slices` are those that were segmented; the mask is 0 elsewhere. `probabilities`, where asked for,
    are float32 [label - 1, z, y, x], before clean-up. `timings` are seconds by stage.

    Each `save` method writes its file whole or not at all, never over an input, or raises OutputError.
    """

    scan: Scan
    mask: np.ndarray
    organs: tuple[Organ, ...]
    slices: range
    probabilities: np.ndarray | None
    spec: ModelSpec
    model_sha256: str
    backend: str
    device: str
    precision: str
    timings: dict[str, float]
    warnings: list[str]

    def __repr__(self) -> str:
        return f"Result(model={self.spec.name!r}, volumes_ml={self.volumes_ml}, backend={self.backend!r})"

    @property
    def volumes_ml(self) -> dict[str, float]:
        return {organ.name: organ.voxels * self.scan.voxel_ml for organ in self.organs}

    @property
    def is_ct(self) -> bool:
        """Whether the voxels are Hounsfield units. Where the scan does not say, its model does."""
        return (self.scan.modality or self.spec.modality) == "CT"

    @property
    def box(self) -> tuple[slice, ...] | None:
        """The bounding box of all labels together, or None if the mask is empty."""
        axes = zip(*(organ.box for organ in self.organs if organ.box), strict=True)
        return tuple(slice(min(part.start for part in axis), max(part.stop for part in axis)) for axis in axes) or None

    def save(self, path: PathLike) -> None:
        """The mask, with the scan's geometry, as .nii.gz, .nii, .nrrd or .mha."""
        self._save_volume(self.mask[None], path)

    def save_probabilities(self, path: PathLike) -> None:
        """Each label's probability as float32, in the formats of `save`. Several labels make a fourth axis."""
        if self.probabilities is None:
            raise OutputError("this result kept no probabilities: ask for them with segment(..., probabilities=True)")
        self._save_volume(self.probabilities, path)

    def save_masked(self, path: PathLike) -> None:
        """The scan inside the mask, in the formats of `save`. Outside it a CT is air, and anything else is 0."""
        self._require_voxels()
        voxels, box = self.scan.voxels, self.box
        holds_air = self.is_ct and np.can_cast(np.int16, voxels.dtype)
        masked = np.full_like(voxels, MASKED_OUT_HU if holds_air else 0)
        if box:
            np.copyto(masked[box], voxels[box], where=self.mask[box] > 0)
        self._save_volume(masked[None], path)

    def save_dicom_seg(self, path: PathLike) -> None:
        """A DICOM Segmentation in the source's study. The scan must have been read from DICOM."""
        from runtime.writers.dicom_seg import write_dicom_seg

        write_dicom_seg(self, path)

    def save_rtstruct(self, path: PathLike) -> None:
        """An RT Structure Set in the source's study. The scan must have been read from DICOM."""
        from runtime.writers.rtstruct import write_rtstruct

        write_rtstruct(self, path)

    def save_mesh(self, path: PathLike) -> None:
        """A .stl of the closed, smoothed surface of all labels together, in LPS millimetres."""
        from runtime.writers.mesh import write_mesh

        write_mesh(self, path)

    def report(self) -> dict[str, Any]:
        """Measurements, warnings, the model, the backend and timings, with nothing that identifies the patient."""
        from runtime.writers.report import build_report

        return build_report(self)

    def save_report(self, path: PathLike) -> None:
        """`report()` as a .json."""
        from runtime.writers.report import write_report

        write_report(self, path)

    def save_preview(self, path: PathLike) -> None:
        """A .png of the axial, coronal and sagittal planes that hold the most of the mask."""
        from runtime.writers.preview import write_preview

        self._require_voxels()
        write_preview(self, path)

    def to_simpleitk(self) -> "SimpleITK.Image":
        """A copy of the mask, with the scan's geometry."""
        import SimpleITK

        image = SimpleITK.GetImageFromArray(self.mask)
        image.SetSpacing(self.scan.spacing)
        image.SetOrigin(self.scan.affine[:3, 3].tolist())
        image.SetDirection((self.scan.affine[:3, :3] / self.scan.spacing).ravel().tolist())
        return image

    def _require_voxels(self) -> None:
        if self.scan.blank:
            raise OutputError("a stream does not keep the scan's voxels, so its result cannot show them")

    def _save_volume(self, channels: np.ndarray, path: PathLike) -> None:
        from runtime.writers.volume import write_volume

        write_volume(self.scan, channels, path)
