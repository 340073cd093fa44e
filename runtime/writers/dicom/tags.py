"""The tags that a SEG and an RTSTRUCT share: the source's patient and study, a new series, and references."""

from collections.abc import Iterable
from datetime import datetime
from typing import Any

from pydicom import DataElement, Dataset, FileMetaDataset, config
from pydicom.datadict import dictionary_VR
from pydicom.uid import UID, generate_uid

from runtime.scan.headers import DicomFrame
from runtime.segmentation import Segmentation
from runtime.support import software
from runtime.support.files import PathLike, atomic_output
from runtime.writers.labels import Code

# The standard wants these present even where an anonymiser has removed them.
ALWAYS_COPIED = (
    *("PatientName", "PatientID", "PatientBirthDate", "PatientSex", "PositionReferenceIndicator"),
    *("StudyInstanceUID", "StudyDate", "StudyTime", "StudyID", "AccessionNumber", "ReferringPhysicianName"),
)
COPIED_IF_SET = ("IssuerOfPatientID", "StudyDescription", "PatientAge")
ANONYMISATION = ("PatientIdentityRemoved", "DeidentificationMethod")
ARTIFICIAL_INTELLIGENCE = Code("123110", "DCM", "Artificial Intelligence")
LONG_STRING_BYTES = 64


def tags(**values: Any) -> Dataset:
    """A dataset by keywords. Values are not validated: what a source got wrong must stay so, to match it."""
    dataset = Dataset()
    for keyword, value in values.items():
        dataset.add(DataElement(keyword, dictionary_VR(keyword), value, validation_mode=config.IGNORE))
    return dataset


def add_verbatim(dataset: Dataset, keyword: str, text: str) -> None:
    """Store text as it is, where pydicom would parse each number in it and make an object of that."""
    dataset.add(DataElement(keyword, dictionary_VR(keyword), text, already_converted=True))


def long_string(text: str) -> str:
    """A model's own text, cut to what DICOM's LO holds."""
    allowed = "".join(letter if letter.isprintable() and letter != "\\" else " " for letter in text)
    return allowed.encode()[:LONG_STRING_BYTES].decode(errors="ignore").strip() or "unnamed"


def decimals(values: Iterable[float]) -> list[str]:
    """Numbers within the 16 characters of DICOM's DS."""
    return [f"{value:.10g}" for value in values]


def coded(code: Code) -> list[Dataset]:
    return [tags(CodeValue=code.value, CodingSchemeDesignator=code.scheme, CodeMeaning=code.meaning)]


def algorithm_name(result: Segmentation) -> str:
    return long_string(f"{software.NAME} {result.model_name}")


def algorithm(result: Segmentation) -> list[Dataset]:
    return [
        tags(
            AlgorithmFamilyCodeSequence=coded(ARTIFICIAL_INTELLIGENCE),
            AlgorithmName=algorithm_name(result),
            AlgorithmVersion=software.VERSION,
            AlgorithmParameters=f"model sha256 {' '.join(origin.sha256 for origin in result.models)}",
        )
    ]


def instance_reference(instance: Dataset) -> Dataset:
    return tags(
        ReferencedSOPClassUID=instance.SOPClassUID,
        ReferencedSOPInstanceUID=instance.SOPInstanceUID,
    )


def frame_reference(frame: DicomFrame) -> Dataset:
    reference = instance_reference(frame.instance)
    if frame.number is not None:
        reference.ReferencedFrameNumber = frame.number
    return reference


def new_instance(
    result: Segmentation, frames: tuple[DicomFrame, ...], sop_class: UID, modality: str, series_number: int
) -> Dataset:
    """The one instance of a new series in the source's study."""
    source, now = frames[0].instance, datetime.now()
    # Where an anonymiser removed it, every output of this series gets the same stand-in.
    frame_of_reference = source.get("FrameOfReferenceUID") or generate_uid(entropy_srcs=[source.SeriesInstanceUID])
    optional = COPIED_IF_SET + ANONYMISATION * all(source.get(keyword) for keyword in ANONYMISATION)
    return tags(
        **{keyword: source.get(keyword) for keyword in ALWAYS_COPIED},
        **{keyword: text for keyword in optional if (text := source.get(keyword))},
        SpecificCharacterSet="ISO_IR 192",
        SOPClassUID=sop_class,
        SOPInstanceUID=generate_uid(None),
        InstanceNumber=1,
        InstanceCreationDate=f"{now:%Y%m%d}",
        InstanceCreationTime=f"{now:%H%M%S}",
        Modality=modality,
        SeriesInstanceUID=generate_uid(None),
        SeriesNumber=series_number,
        SeriesDescription=algorithm_name(result),
        FrameOfReferenceUID=frame_of_reference,
        Manufacturer=software.NAME,
        ManufacturerModelName=software.NAME,
        DeviceSerialNumber="none",
        SoftwareVersions=software.VERSION,
    )


def save_instance(result: Segmentation, dataset: Dataset, syntax: UID, path: PathLike) -> None:
    dataset.file_meta = FileMetaDataset(tags(TransferSyntaxUID=syntax))
    with atomic_output(path, result.scan.files) as partial:
        dataset.save_as(partial, enforce_file_format=True)
