"""The mask as a binary DICOM Segmentation, whose frames lie on the source's.

It is written here and not by highdicom, which for a hundred labels takes gigabytes and is many times slower.
"""

import struct
from collections.abc import Iterator
from functools import cache
from typing import BinaryIO

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage
from skimage.color import rgb2lab

from runtime.readers.guards import quietly
from runtime.scan import Scan
from runtime.scan.headers import DicomFrame
from runtime.segmentation import Organ
from runtime.writers.dicom.encoding import Encoder
from runtime.writers.dicom.instance import Instance
from runtime.writers.dicom.source import Section, sections, source_header
from runtime.writers.dicom.tags import (
    algorithm,
    algorithm_name,
    algorithm_type,
    coded,
    coded_label,
    decimals,
    frame_reference,
    pixel_format,
    series_reference,
    tags,
)
from runtime.writers.dicom.uids import derived_uid
from runtime.writers.findings import IMPLAUSIBLE, Findings
from runtime.writers.label_table import Code

SEGMENTATION = Code("113076", "DCM", "Segmentation")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
# A segment's number, and the segment on one frame.
Part = tuple[int, Section]


def segment_numbers(result: Findings) -> dict[int, int]:
    """By mask value. The standard has segments count from 1 without a gap."""
    return {value: number for number, value in enumerate(sorted(result.labels), start=1)}


@quietly()
def write_dicom_seg(result: Findings, file: BinaryIO, _: str) -> None:
    instance = Instance(result, "dicom_seg", sop_class=SegmentationStorage, modality="SEG")
    dataset, frames, numbers = instance.dataset, instance.frames, segment_numbers(result)
    organs = sorted(result.organs, key=lambda organ: organ.value)
    parts = [(numbers[organ.value], section) for organ in organs for section in sections(result, frames, organ)]
    # A SEG needs a frame, even where nothing was found.
    parts = parts or [(1, Section(frames[0], result.mask[0, :0, :0], value=1, row=0, column=0))]
    height, width = result.mask.shape[1:]
    dataset.update(instance.frame_of_reference())
    dataset.update(instance.lossy_compression())
    dataset.update(instance.remarks_in("ImageComments"))
    dataset.update(_dimensions(derived_uid(dataset.SOPInstanceUID, "dimensions")))
    dataset.update(
        tags(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=instance.date,
            ContentTime=instance.time,
            ContentLabel=IMPLAUSIBLE if result.reasons else "SEGMENTATION",
            ContentDescription=instance.marked(algorithm_name(result)),
            ContentCreatorName="",
            SegmentationType="BINARY",
            ReferencedSeriesSequence=[series_reference(frames)],
            SegmentsOverlap="NO",
            SegmentSequence=[_segment(result, instance, organ, numbers[organ.value]) for organ in organs],
            SharedFunctionalGroupsSequence=[_shared_groups(result.scan)],
            NumberOfFrames=len(parts),
        )
    )
    dataset.update(pixel_format(rows=height, columns=width, bits=1, is_colour=False))
    encoder, groups = Encoder(ExplicitVRLittleEndian), "PerFrameFunctionalGroupsSequence"
    bulk = {
        groups: iter(encoder.sequence_in_pieces(groups, _frame_groups(encoder, parts, frames))),
        "PixelData": _pixel_data(encoder, [section for _, section in parts], height, width),
    }
    instance.write(file, bulk=bulk)


def _segment(result: Findings, instance: Instance, organ: Organ, number: int) -> Dataset:
    label = result.labels[organ.value]
    lab = (rgb2lab(np.array(label.colour, np.uint8)) + np.array((0, 128, 128))) / (100, 255, 255)
    segment = tags(
        SegmentNumber=number,
        SegmentLabel=organ.name,
        SegmentAlgorithmType=algorithm_type(result),
        SegmentAlgorithmName=algorithm_name(result),
        SegmentationAlgorithmIdentificationSequence=algorithm(result),
        RecommendedDisplayCIELabValue=[round(part * 0xFFFF) for part in lab.clip(0, 1).tolist()],
    )
    segment.update(coded_label(label, "SegmentedPropertyTypeCodeSequence"))
    segment.update(instance.remarks_on(organ, "SegmentDescription"))
    return segment


def _dimensions(uid: str) -> Dataset:
    groups = {
        "ReferencedSegmentNumber": "SegmentIdentificationSequence",
        "ImagePositionPatient": "PlanePositionSequence",
    }
    return tags(
        DimensionOrganizationSequence=[tags(DimensionOrganizationUID=uid)],
        DimensionIndexSequence=[
            tags(DimensionOrganizationUID=uid, DimensionIndexPointer=Tag(index), FunctionalGroupPointer=Tag(group))
            for index, group in groups.items()
        ],
    )


def _shared_groups(scan: Scan) -> Dataset:
    header = source_header(scan)
    along_row, along_column, _ = (scan.affine[:3, :3] / scan.spacing).T
    normal = np.cross(along_row, along_column)
    heights = np.array([frame.position for frame in header.frames]) @ normal
    gaps = np.abs(np.diff(heights) if len(heights) > 1 else [scan.affine[:3, 2] @ normal])
    (gap,) = decimals([np.median(gaps) if header.resampled else gaps.mean()])
    measures = tags(PixelSpacing=decimals(scan.spacing[1::-1]), SliceThickness=gap)
    if not header.resampled:
        measures.SpacingBetweenSlices = gap
    orientation = tags(ImageOrientationPatient=decimals([*along_row, *along_column]))
    return tags(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _frame_groups(encoder: Encoder, parts: list[Part], frames: tuple[DicomFrame, ...]) -> Iterator[bytes]:
    used = {section.frame for _, section in parts}
    ranks = {frame: rank for rank, frame in enumerate(filter(used.__contains__, frames), start=1)}
    purpose, derivation = coded(SOURCE_IMAGE), coded(SEGMENTATION)

    @cache
    def of_frame(frame: DicomFrame) -> tuple[bytes, bytes]:
        source = frame_reference(frame)
        source.update(tags(PurposeOfReferenceCodeSequence=purpose, SpatialLocationsPreserved="YES"))
        origin = tags(DerivationImageSequence=[tags(SourceImageSequence=[source], DerivationCodeSequence=derivation)])
        place = tags(PlanePositionSequence=[tags(ImagePositionPatient=decimals(frame.position))])
        return encoder.dataset(origin), encoder.dataset(place)

    for number, section in parts:
        origin, place = of_frame(section.frame)
        indices = encoder.element("DimensionIndexValues", struct.pack("<II", number, ranks[section.frame]))
        segment = encoder.element("ReferencedSegmentNumber", struct.pack("<H", number))
        content = encoder.sequence("FrameContentSequence", [indices])
        yield origin + content + place + encoder.sequence("SegmentIdentificationSequence", [segment])


def _pixel_data(encoder: Encoder, found: list[Section], height: int, width: int) -> Iterator[bytes]:
    """Frames of one bit a pixel follow each other with no padding. Any eight of them end on a whole byte."""
    length = -(-len(found) * height * width // 8)
    yield encoder.head("PixelData", length + length % 2, "OB")
    for start in range(0, len(found), 8):
        eight = found[start : start + 8]
        planes = np.zeros((len(eight), height, width), bool)
        for plane, section in zip(planes, eight, strict=True):
            rows, columns = section.labels.shape
            plane[section.row : section.row + rows, section.column : section.column + columns] = section.inside
        yield np.packbits(planes, bitorder="little").tobytes()
    yield bytes(length % 2)
