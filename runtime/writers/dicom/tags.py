"""Small datasets that the DICOM outputs share: codes, references, and the algorithm."""

from collections.abc import Iterable
from typing import Any

from pydicom import DataElement, Dataset, config
from pydicom.datadict import dictionary_VR

from runtime.scan.headers import DicomFrame
from runtime.support import software
from runtime.writers.findings import Findings
from runtime.writers.label_table import Code
from runtime.writers.labels import Description

ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
SHORT_CODE_LENGTH = 16


def tags(**values: Any) -> Dataset:
    """A dataset by keywords. Values are not validated: what a source got wrong must stay so, to match it."""
    dataset = Dataset()
    for keyword, value in values.items():
        representation = dictionary_VR(keyword)
        if representation == "LO" and isinstance(value, str):
            value = value.replace("\\", " ")  # It would part one value into two.
        dataset.add(DataElement(keyword, representation, value, validation_mode=config.IGNORE))
    return dataset


def add_verbatim(dataset: Dataset, keyword: str, value: object) -> None:
    """Store text as it is, where pydicom would parse it."""
    dataset.add(DataElement(keyword, dictionary_VR(keyword), value, already_converted=True))


def decimals(values: Iterable[float]) -> list[str]:
    """Numbers within the 16 characters of DICOM's DS."""
    return [f"{value:.10g}" for value in values]


def coded(code: Code) -> list[Dataset]:
    value = {"CodeValue" if len(code.value) <= SHORT_CODE_LENGTH else "LongCodeValue": code.value}
    return [tags(**value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning)]


def coded_label(label: Description, type_keyword: str) -> Dataset:
    """The label's category, type and site. The side belongs to the site where there is one, and else to the type."""
    kind, dataset = coded(label.code), tags(SegmentedPropertyCategoryCodeSequence=coded(label.category))
    if label.site:
        dataset.AnatomicRegionSequence = coded(label.site)
    if label.side_code and label.site:
        dataset.AnatomicRegionSequence[0].AnatomicRegionModifierSequence = coded(label.side_code)
    elif label.side_code:
        kind[0].SegmentedPropertyTypeModifierCodeSequence = coded(label.side_code)
    setattr(dataset, type_keyword, kind)
    return dataset


def algorithm_name(result: Findings) -> str:
    return f"{software.NAME} {result.model_name}"


def algorithm_type(result: Findings) -> str:
    return "SEMIAUTOMATIC" if any(code == "edited" for code, _ in result.caveats) else "AUTOMATIC"


def algorithm_parameters(result: Findings) -> str:
    return f"model sha256 {' '.join(origin.sha256 for origin in result.models)}".strip()


def algorithm(result: Findings) -> list[Dataset]:
    return [
        tags(
            AlgorithmFamilyCodeSequence=coded(ARTIFICIAL_INTELLIGENCE),
            AlgorithmName=algorithm_name(result),
            AlgorithmVersion=software.VERSION,
            AlgorithmParameters=algorithm_parameters(result),
        )
    ]


def instance_reference(instance: Dataset) -> Dataset:
    return tags(ReferencedSOPClassUID=instance.SOPClassUID, ReferencedSOPInstanceUID=instance.SOPInstanceUID)


def instance_references(frames: tuple[DicomFrame, ...]) -> list[Dataset]:
    """One for each file, however many frames it has."""
    instances = {frame.instance.SOPInstanceUID: frame.instance for frame in frames}
    return list(map(instance_reference, instances.values()))


def series_reference(frames: tuple[DicomFrame, ...]) -> Dataset:
    uid = frames[0].instance.SeriesInstanceUID
    return tags(SeriesInstanceUID=uid, ReferencedInstanceSequence=instance_references(frames))


def pixel_format(*, rows: int, columns: int, bits: int, is_colour: bool) -> Dataset:
    dataset = tags(
        Rows=rows, Columns=columns, PixelRepresentation=0, BitsAllocated=bits, BitsStored=bits, HighBit=bits - 1
    )
    if is_colour:
        dataset.update(tags(SamplesPerPixel=3, PhotometricInterpretation="RGB", PlanarConfiguration=0))
    else:
        dataset.update(tags(SamplesPerPixel=1, PhotometricInterpretation="MONOCHROME2"))
    return dataset


def frame_reference(frame: DicomFrame) -> Dataset:
    reference = instance_reference(frame.instance)
    if frame.number is not None:
        reference.ReferencedFrameNumber = frame.number
    return reference
