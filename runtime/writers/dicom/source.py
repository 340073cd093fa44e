"""The source slices that a DICOM output refers to, and the mask as it lies on them."""

from typing import NamedTuple

import numpy as np

from runtime.errors import OutputError
from runtime.readers.dicom.tags import text
from runtime.scan import Scan
from runtime.scan.headers import DicomFrame, DicomHeader
from runtime.segmentation import Organ, Segmentation

NEEDED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


class Section(NamedTuple):
    """An organ's box on one source frame. `labels[0, 0]` is the mask at the frame's `row` and `column`."""

    frame: DicomFrame
    labels: np.ndarray
    value: int
    row: int
    column: int

    @property
    def inside(self) -> np.ndarray:
        return self.labels == self.value


def source_header(scan: Scan) -> DicomHeader:
    """The scan's header, if an output can refer to each of its frames."""
    if not isinstance(scan.header, DicomHeader):
        raise OutputError("DICOM outputs refer to source slices, and this scan was not read from DICOM")
    frames = scan.header.frames
    for keyword in NEEDED_UIDS:
        if not all(text(frame.instance, keyword) for frame in frames):
            raise OutputError(f"DICOM outputs refer to source slices by UID, and these have no {keyword}")
    if len({(text(frame.instance, "SOPInstanceUID"), frame.number) for frame in frames}) < len(frames):
        raise OutputError("DICOM outputs refer to source slices by UID, and these share a SOPInstanceUID")
    return scan.header


def sections(result: Segmentation, frames: tuple[DicomFrame, ...], organ: Organ) -> list[Section]:
    """The organ on each frame that it crosses. A frame of an uneven series takes the mask's nearest slice."""
    if organ.box is None:
        return []
    slices, rows, columns = organ.box
    to_z = np.linalg.inv(result.scan.affine)[2]
    nearest = np.rint(np.array([frame.position for frame in frames]) @ to_z[:3] + to_z[3]).astype(int).tolist()
    crossed = (
        Section(frame, result.mask[z, rows, columns], value=organ.value, row=rows.start, column=columns.start)
        for frame, z in zip(frames, nearest, strict=True)
        if slices.start <= z < slices.stop
    )
    return [section for section in crossed if section.inside.any()]
