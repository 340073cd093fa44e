"""The mask as an RT Structure Set, with contours on the source's slices."""

from collections.abc import Iterator

import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from runtime.readers.guards import quietly
from runtime.scan.headers import DicomFrame
from runtime.segmentation import Organ, Segmentation
from runtime.support import software
from runtime.support.files import PathLike
from runtime.writers.dicom.contours import trace_contours
from runtime.writers.dicom.source import Section, sections, source_header
from runtime.writers.dicom.tags import (
    add_verbatim,
    algorithm,
    algorithm_name,
    coded,
    frame_reference,
    long_string,
    new_instance,
    save_instance,
    tags,
)
from runtime.writers.labels import label_codes, label_colour

SERIES_NUMBER = 9002
# Retired, but it is the class by which planning systems expect a study to be referred to.
DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"


@quietly()
def write_rtstruct(result: Segmentation, path: PathLike) -> None:
    frames = source_header(result.scan).frames
    dataset = new_instance(result, frames, RTStructureSetStorage, "RTSTRUCT", SERIES_NUMBER)
    dataset.update(
        tags(
            OperatorsName="",
            StructureSetLabel=software.NAME,
            StructureSetName=algorithm_name(result),
            StructureSetDate=dataset.InstanceCreationDate,
            StructureSetTime=dataset.InstanceCreationTime,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_source_images(frames, dataset.FrameOfReferenceUID)],
            StructureSetROISequence=[_roi(result, organ, dataset.FrameOfReferenceUID) for organ in result.organs],
            ROIContourSequence=[_roi_contours(result, frames, organ) for organ in result.organs],
            RTROIObservationsSequence=list(map(_observation, result.organs)),
        )
    )
    # With explicit VRs a contour's points could take only 64 kB.
    save_instance(result, dataset, ImplicitVRLittleEndian, path)


def _source_images(frames: tuple[DicomFrame, ...], frame_of_reference: str) -> Dataset:
    source = frames[0].instance
    series = tags(
        SeriesInstanceUID=source.SeriesInstanceUID,
        ContourImageSequence=list(map(frame_reference, frames)),
    )
    study = tags(
        ReferencedSOPClassUID=DETACHED_STUDY,
        ReferencedSOPInstanceUID=source.StudyInstanceUID,
        RTReferencedSeriesSequence=[series],
    )
    return tags(FrameOfReferenceUID=frame_of_reference, RTReferencedStudySequence=[study])


def _roi(result: Segmentation, organ: Organ, frame_of_reference: str) -> Dataset:
    return tags(
        ROINumber=organ.value,
        ROIName=long_string(organ.name),
        ReferencedFrameOfReferenceUID=frame_of_reference,
        ROIGenerationAlgorithm="AUTOMATIC",
        ROIGenerationDescription=algorithm_name(result),
        ROIDerivationAlgorithmIdentificationSequence=algorithm(result),
    )


def _observation(organ: Organ) -> Dataset:
    category, kind = label_codes(organ.name)
    return tags(
        ObservationNumber=organ.value,
        ReferencedROINumber=organ.value,
        SegmentedPropertyCategoryCodeSequence=coded(category),
        RTROIIdentificationCodeSequence=coded(kind),
        RTROIInterpretedType="ORGAN",
        ROIInterpreter="",
    )


def _roi_contours(result: Segmentation, frames: tuple[DicomFrame, ...], organ: Organ) -> Dataset:
    roi = tags(ReferencedROINumber=organ.value, ROIDisplayColor=list(label_colour(organ.value)))
    if found := sections(result, frames, organ):
        roi.ContourSequence = [contour for section in found for contour in _contours(section, result.scan.affine)]
    return roi


def _contours(section: Section, affine: np.ndarray) -> Iterator[Dataset]:
    image = [frame_reference(section.frame)]
    for corners in trace_contours(section.inside):
        points = np.add(corners, (section.column, section.row)) @ affine[:3, :2].T + section.frame.position
        # plastimatch drops a last point that differs from the first in z alone, so close along the most level edge.
        points = np.roll(points, -np.abs(np.diff(points[:, 2], prepend=points[-1, 2])).argmin(), axis=0)
        contour = tags(
            ContourImageSequence=image, ContourGeometricType="CLOSED_PLANAR", NumberOfContourPoints=len(points)
        )
        add_verbatim(contour, "ContourData", "\\".join(["%.4f"] * points.size) % tuple(points.ravel().tolist()))
        yield contour
