"""The mask as an RT Structure Set, with contours on the source's slices."""

from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
from pydicom import Dataset
from pydicom.uid import ImplicitVRLittleEndian, RTStructureSetStorage

from runtime.readers.guards import quietly
from runtime.scan.headers import DicomFrame
from runtime.segmentation import Organ
from runtime.support import software
from runtime.writers.dicom.contours import trace_contours
from runtime.writers.dicom.encoding import Encoder
from runtime.writers.dicom.instance import Instance
from runtime.writers.dicom.source import Section, sections
from runtime.writers.dicom.tags import algorithm, algorithm_name, algorithm_type, coded_label, frame_reference, tags
from runtime.writers.findings import IMPLAUSIBLE, Findings
from runtime.writers.labels import CATEGORY_CODES

# Retired, but it is the class by which planning systems expect a study to be referred to.
DETACHED_STUDY = "1.2.840.10008.3.1.2.3.1"
# With explicit VRs a contour's points could take only 64 kB.
SYNTAX = ImplicitVRLittleEndian


@quietly()
def write_rtstruct(result: Findings, file: BinaryIO, _: str) -> None:
    instance = Instance(result, "rtstruct", sop_class=RTStructureSetStorage, modality="RTSTRUCT")
    dataset, frames = instance.dataset, instance.frames
    dataset.update(instance.frame_of_reference())
    dataset.update(instance.remarks_in("StructureSetDescription"))
    dataset.update(
        tags(
            OperatorsName="",
            StructureSetLabel=_label(result),
            StructureSetName=instance.marked(algorithm_name(result)),
            StructureSetDate=instance.date,
            StructureSetTime=instance.time,
            ApprovalStatus="UNAPPROVED",
            ReferencedFrameOfReferenceSequence=[_source_images(frames, dataset.FrameOfReferenceUID)],
            StructureSetROISequence=[_roi(result, instance, organ) for organ in result.organs],
            RTROIObservationsSequence=[_observation(result, organ) for organ in result.organs],
        )
    )
    encoder, contours = Encoder(SYNTAX), "ROIContourSequence"
    instance.write(file, SYNTAX, {contours: encoder.sequence_in_pieces(contours, _rois(encoder, result, frames))})


def _label(result: Findings) -> str:
    """Planning systems list structure sets by these 16 characters."""
    return IMPLAUSIBLE if result.reasons else software.NAME + " CHECK" * bool(result.notable_codes)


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


def _roi(result: Findings, instance: Instance, organ: Organ) -> Dataset:
    roi = tags(
        ROINumber=organ.value,
        ROIName=organ.name,
        ReferencedFrameOfReferenceUID=instance.dataset.FrameOfReferenceUID,
        ROIGenerationAlgorithm=algorithm_type(result),
        ROIGenerationDescription=algorithm_name(result),
        ROIDerivationAlgorithmIdentificationSequence=algorithm(result),
    )
    roi.update(instance.remarks_on(organ, "ROIDescription"))
    return roi


def _observation(result: Findings, organ: Organ) -> Dataset:
    label = result.labels[organ.value]
    is_organ = label.category in (CATEGORY_CODES["anatomy"], CATEGORY_CODES["tissue"])
    observation = tags(
        ObservationNumber=organ.value,
        ReferencedROINumber=organ.value,
        RTROIInterpretedType="ORGAN" if is_organ else "",
        ROIInterpreter="",
    )
    observation.update(coded_label(label, "RTROIIdentificationCodeSequence"))
    return observation


def _rois(encoder: Encoder, result: Findings, frames: tuple[DicomFrame, ...]) -> Iterator[bytes]:
    @cache
    def on_frame(frame: DicomFrame) -> bytes:
        return encoder.dataset(
            tags(ContourImageSequence=[frame_reference(frame)], ContourGeometricType="CLOSED_PLANAR")
        )

    for organ in result.organs:
        contours = [
            on_frame(section.frame)
            + encoder.element("NumberOfContourPoints", b"%d" % len(points))
            + encoder.element("ContourData", b"\\".join([b"%.4f"] * points.size) % tuple(points.ravel().tolist()))
            for section in sections(result, frames, organ)
            for points in _polygons(section, result.scan.affine)
        ]
        colour = encoder.dataset(tags(ROIDisplayColor=list(result.labels[organ.value].colour)))
        number = encoder.dataset(tags(ReferencedROINumber=organ.value))
        yield colour + (encoder.sequence("ContourSequence", contours) if contours else b"") + number


def _polygons(section: Section, affine: np.ndarray) -> Iterator[np.ndarray]:
    for corners in trace_contours(section.inside):
        points = np.add(corners, (section.column, section.row)) @ affine[:3, :2].T + section.frame.position
        # plastimatch drops a last point that differs from the first in z alone, so close along the most level edge.
        yield np.roll(points, -np.abs(np.diff(points[:, 2], prepend=points[-1, 2])).argmin(), axis=0)
