"""What headers alone say about a volume."""

from dataclasses import dataclass, field

import numpy as np

from runtime.scan.axes import nearest_axes


@dataclass(frozen=True, repr=False)
class Identifiers:
    """Tags that name a patient or lead to one. Each is "" where the source has none. No repr shows them."""

    patient_id: str = ""
    patient_id_issuer: str = ""
    patient_name: str = ""
    patient_birth_date: str = ""
    accession_number: str = ""
    study_date: str = ""
    study_uid: str = ""
    series_uid: str = ""


@dataclass(frozen=True, kw_only=True)
class VolumeInfo:
    """One volume of a source. `key` chooses it as `read_scan(series=key)`, and is None where there is no choice.

    `size` and `spacing` run along the stored x, y and z. Their z is the count of stored slices and the median
    millimetres between them. `problem` says why reading will be refused, as far as the headers show.
    """

    key: str | None = field(default=None, repr=False)
    format: str
    size: tuple[int, int, int]
    spacing: tuple[float, float, float]
    orientation: str
    modality: str | None = None
    units: str | None = None
    series_number: int | None = None
    description: str = field(default="", repr=False)  # Free text, in which people also type names.
    image_type: tuple[str, ...] = ()
    phase: tuple[str, ...] = ()
    slice_thickness: float | None = None
    is_scout: bool = False
    is_derived: bool = False
    problem: str | None = field(default=None, repr=False)
    identifiers: Identifiers = field(default=Identifiers(), repr=False)

    @property
    def slice_count(self) -> int:
        return self.size[2]


def plane_name(affine: np.ndarray) -> str:
    """The anatomical plane that is nearest to that of the stored slices."""
    stored_axes = [stored for stored, _ in nearest_axes(affine)]
    return ("axial", "coronal", "sagittal")[stored_axes.index(0)]
