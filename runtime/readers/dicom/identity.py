"""Which series, and which coordinate system, an instance belongs to."""

from functools import partial

from pydicom import Dataset

from runtime.readers.dicom.tags import text

_SERIES_TAGS = ("SeriesInstanceUID", "SeriesNumber", "Modality", "PatientID")
_STAND_INS_FOR_BLANK_UID = ("StudyInstanceUID", "FrameOfReferenceUID", "SeriesDescription")


def series_identity(tags: Dataset) -> str:
    keywords = _SERIES_TAGS if text(tags, "SeriesInstanceUID") else _SERIES_TAGS + _STAND_INS_FOR_BLANK_UID
    return "\n".join(map(partial(text, tags), keywords))


def frame_of_reference(tags: Dataset) -> str:
    return text(tags, "FrameOfReferenceUID")
