"""The source slices that a DICOM output refers to, and the mask as it lies on them."""

from typing import NamedTuple

import numpy as np

from runtime.errors import OutputError
from runtime.readers.guards import quietly
from runtime.scan import Scan
from runtime.scan.headers import DicomFrame, DicomHeader
from runtime.segmentation import Organ, Segmentation

NEEDED_UIDS = ("StudyInstanceUID", "SeriesInstanceUID", "SOPClassUID", "SOPInstanceUID")


class Section(NamedTuple):
    """An organ on one source frame. `inside[0, 0]` is the frame's pixel at `row` and `column`."""

    frame: DicomFrame
    inside: np.ndarray
    row: int
    column: int


@quietly()
def source_header(scan: Scan) -> DicomHeader:
    """The scan's header, if an output can refer to each of its frames."""
    if not isinstance(scan.header, DicomHeader):
        raise OutputError("DICOM SEG and RTSTRUCT refer to source slices, and this scan was not read from DICOM")
    frames = scan.header.frames
    for keyword in NEEDED_UIDS:
        if not all(frame.instance.get(keyword) for frame in frames):
            raise OutputError(f"DICOM SEG and RTSTRUCT refer to source slices by UID, and these have no {keyword}")
    if len({(frame.instance.SOPInstanceUID, frame.number) for frame in frames}) < len(frames):
        raise OutputError("DICOM SEG and RTSTRUCT refer to source slices by UID, and these share a SOPInstanceUID")
    return scan.header


def sections(result: Segmentation, frames: tuple[DicomFrame, ...], organ: Organ) -> list[Section]:
    """The organ on each frame that it crosses. A frame of an uneven series takes the mask's nearest slice."""
    if organ.box is None:
        return []
    slices, rows, columns = organ.box
    to_z = np.linalg.inv(result.scan.affine)[2]
    found = []
    for frame in frames:
        z = round(to_z @ (*frame.position, 1))
        if slices.start <= z < slices.stop and (inside := result.mask[z, rows, columns] == organ.value).any():
            found.append(Section(frame, inside, rows.start, columns.start))
    return found
