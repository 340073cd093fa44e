"""A volume's description, from its tags."""

from contextlib import suppress

import numpy as np
from pydicom import Dataset

from runtime.readers.description import Identifiers, VolumeInfo, plane_name
from runtime.readers.dicom.catalogue import Volume
from runtime.readers.dicom.frames import stated_mm
from runtime.readers.dicom.geometry import frame_affine, heights, plane_axes
from runtime.readers.dicom.tags import integer, prose, text
from runtime.support.endings import Format


def describe(volume: Volume, problem: str | None = None) -> VolumeInfo:
    frames, tags = volume.stack.frames, volume.tags
    first = frames[0]
    rows, columns = first.shape
    between_rows, between_columns = first.pixel_spacing
    between_slices = float(np.median(np.diff(np.sort(heights(frames)))))
    image_type = tuple(part.strip() for part in text(tags, "ImageType").upper().split("\\") if part.strip())
    return VolumeInfo(
        key=volume.key,
        format=Format.DICOM.value,
        size=(columns, rows, len(frames)),
        spacing=(between_columns, between_rows, between_slices),
        orientation=plane_name(frame_affine(first, plane_axes(first)[2])),
        modality=text(tags, "Modality") or None,
        units=first.units,
        series_number=_series_number(tags),
        description=prose(tags, "SeriesDescription"),
        image_type=image_type,
        phase=volume.stack.phase,
        slice_thickness=stated_mm(tags, first.number, "SliceThickness"),
        is_scout=volume.is_scout,
        is_derived=image_type[:1] == ("DERIVED",),
        problem=problem or volume.stack.problem,
        identifiers=identifiers_of(tags),
    )


def identifiers_of(tags: Dataset) -> Identifiers:
    return Identifiers(
        patient_id=prose(tags, "PatientID"),
        patient_id_issuer=prose(tags, "IssuerOfPatientID"),
        patient_name=prose(tags, "PatientName"),
        patient_birth_date=text(tags, "PatientBirthDate"),
        accession_number=prose(tags, "AccessionNumber"),
        study_date=text(tags, "StudyDate"),
        study_uid=text(tags, "StudyInstanceUID"),
        series_uid=text(tags, "SeriesInstanceUID"),
    )


def _series_number(tags: Dataset) -> int | None:
    with suppress(ValueError, OverflowError):
        if text(tags, "SeriesNumber"):
            return integer(tags, "SeriesNumber")
    return None
