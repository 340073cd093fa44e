"""The mask as a binary DICOM Segmentation, whose frames lie on the source's."""

import numpy as np
from pydicom import Dataset
from pydicom.tag import Tag
from pydicom.uid import ExplicitVRLittleEndian, SegmentationStorage, generate_uid
from skimage.color import rgb2lab

from runtime.readers.dicom.tags import text
from runtime.readers.guards import quietly
from runtime.scan import Scan
from runtime.scan.headers import DicomFrame, DicomHeader
from runtime.segmentation import Organ, Segmentation
from runtime.support.files import PathLike
from runtime.writers.dicom.source import Section, sections, source_header
from runtime.writers.dicom.tags import (
    add_verbatim,
    algorithm,
    algorithm_name,
    coded,
    decimals,
    frame_reference,
    instance_reference,
    long_string,
    new_instance,
    save_instance,
    tags,
)
from runtime.writers.labels import Code, label_codes, label_colour

SERIES_NUMBER = 9001
SEGMENTATION = Code("113076", "DCM", "Segmentation")
SOURCE_IMAGE = Code("121322", "DCM", "Source image for image processing operation")
LOSSY_DETAILS = ("LossyImageCompressionRatio", "LossyImageCompressionMethod")


@quietly()
def write_dicom_seg(result: Segmentation, path: PathLike) -> None:
    header = source_header(result.scan)
    frames = header.frames
    # An absent organ gets one blank frame: a SEG needs a frame, and readers expect one for each segment.
    blank = [Section(frames[0], np.zeros((0, 0), bool), 0, 0)]
    parts = [(organ.value, section) for organ in result.organs for section in sections(result, frames, organ) or blank]
    _, height, width = result.mask.shape
    dataset = new_instance(result, frames, SegmentationStorage, "SEG", SERIES_NUMBER)
    dataset.update(_dimensions())
    dataset.update(_lossy_compression(frames))
    dataset.update(
        tags(
            ImageType=["DERIVED", "PRIMARY"],
            ContentDate=dataset.InstanceCreationDate,
            ContentTime=dataset.InstanceCreationTime,
            ContentLabel="SEGMENTATION",
            ContentDescription=algorithm_name(result),
            ContentCreatorName="",
            SegmentationType="BINARY",
            ReferencedSeriesSequence=[_source_series(frames)],
            SegmentsOverlap="NO",
            SegmentSequence=[_segment(result, organ) for organ in result.organs],
            SharedFunctionalGroupsSequence=[_shared_groups(result.scan, header)],
            PerFrameFunctionalGroupsSequence=_frame_groups(parts, frames),
            NumberOfFrames=len(parts),
            Rows=height,
            Columns=width,
            SamplesPerPixel=1,
            PhotometricInterpretation="MONOCHROME2",
            PixelRepresentation=0,
            BitsAllocated=1,
            BitsStored=1,
            HighBit=0,
        )
    )
    dataset.add_new("PixelData", "OB", _packed_bits([section for _, section in parts], height, width))
    save_instance(result, dataset, ExplicitVRLittleEndian, path)


def _source_series(frames: tuple[DicomFrame, ...]) -> Dataset:
    instances = {frame.instance.SOPInstanceUID: frame.instance for frame in frames}.values()
    return tags(
        SeriesInstanceUID=frames[0].instance.SeriesInstanceUID,
        ReferencedInstanceSequence=list(map(instance_reference, instances)),
    )


def _segment(result: Segmentation, organ: Organ) -> Dataset:
    category, kind = label_codes(organ.name)
    lab = (rgb2lab(np.array(label_colour(organ.value), np.uint8)) + np.array((0, 128, 128))) / (100, 255, 255)
    return tags(
        SegmentNumber=organ.value,
        SegmentLabel=long_string(organ.name),
        SegmentedPropertyCategoryCodeSequence=coded(category),
        SegmentedPropertyTypeCodeSequence=coded(kind),
        SegmentAlgorithmType="AUTOMATIC",
        SegmentAlgorithmName=algorithm_name(result),
        SegmentationAlgorithmIdentificationSequence=algorithm(result),
        RecommendedDisplayCIELabValue=[round(part * 0xFFFF) for part in lab.tolist()],
    )


def _dimensions() -> Dataset:
    uid = generate_uid(None)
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


def _lossy_compression(frames: tuple[DicomFrame, ...]) -> Dataset:
    """What is derived from lossy images must say so."""
    lossy = [frame.instance for frame in frames if text(frame.instance, "LossyImageCompression") == "01"]
    dataset = tags(LossyImageCompression="01" if lossy else "00")
    for keyword in LOSSY_DETAILS:
        if lossy and (value := text(lossy[0], keyword)):
            add_verbatim(dataset, keyword, value)
    return dataset


def _shared_groups(scan: Scan, header: DicomHeader) -> Dataset:
    frames = header.frames
    along_row, along_column, _ = (scan.affine[:3, :3] / scan.spacing).T
    normal = np.cross(along_row, along_column)
    heights = np.array([frame.position for frame in frames]) @ normal
    gaps = np.abs(np.diff(heights) if len(frames) > 1 else [scan.affine[:3, 2] @ normal])
    (gap,) = decimals([np.median(gaps) if header.resampled else gaps.mean()])
    measures = tags(PixelSpacing=decimals(scan.spacing[1::-1]), SliceThickness=gap)
    if not header.resampled:
        measures.SpacingBetweenSlices = gap
    orientation = tags(ImageOrientationPatient=decimals([*along_row, *along_column]))
    return tags(PixelMeasuresSequence=[measures], PlaneOrientationSequence=[orientation])


def _frame_groups(parts: list[tuple[int, Section]], frames: tuple[DicomFrame, ...]) -> list[Dataset]:
    used = {section.frame for _, section in parts}
    ranks = {frame: rank for rank, frame in enumerate(filter(used.__contains__, frames), start=1)}
    purpose, derivation = coded(SOURCE_IMAGE), coded(SEGMENTATION)
    groups = []
    for value, (frame, *_) in parts:
        source = frame_reference(frame)
        source.update(tags(PurposeOfReferenceCodeSequence=purpose, SpatialLocationsPreserved="YES"))
        groups.append(
            tags(
                DerivationImageSequence=[tags(SourceImageSequence=[source], DerivationCodeSequence=derivation)],
                FrameContentSequence=[tags(DimensionIndexValues=[value, ranks[frame]])],
                PlanePositionSequence=[tags(ImagePositionPatient=decimals(frame.position))],
                SegmentIdentificationSequence=[tags(ReferencedSegmentNumber=value)],
            )
        )
    return groups


def _packed_bits(found: list[Section], height: int, width: int) -> bytes:
    """Frames follow each other with no padding. Any eight of them end on a whole byte."""
    packed = []
    for start in range(0, len(found), 8):
        eight = found[start : start + 8]
        planes = np.zeros((len(eight), height, width), bool)
        for plane, (_, inside, row, column) in zip(planes, eight, strict=True):
            plane[row : row + inside.shape[0], column : column + inside.shape[1]] = inside
        packed.append(np.packbits(planes, bitorder="little").tobytes())
    return b"".join(packed)
