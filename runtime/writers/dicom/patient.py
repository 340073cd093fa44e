"""The source's patient and study, as an output repeats them: byte for byte, so that an archive files it with them."""

from contextlib import suppress
from typing import Any

from pydicom import Dataset, config
from pydicom.datadict import dictionary_VR
from pydicom.multival import MultiValue
from pydicom.valuerep import PersonName, validate_value

from runtime.readers.dicom.tags import text
from runtime.writers.dicom.tags import add_verbatim, coded, tags
from runtime.writers.label_table import Code

# Archives match on these, so they are copied even where they break the standard's rules.
IDENTIFIERS = ("PatientName", "PatientID", "StudyInstanceUID", "StudyID", "AccessionNumber")
# The standard wants these present, but lets them be empty.
EMPTY_IF_INVALID = ("PatientBirthDate", "PatientSex", "StudyDate", "StudyTime", "ReferringPhysicianName")
LEFT_OUT_IF_INVALID = (
    *("IssuerOfPatientID", "StudyDescription", "PatientAge"),
    *("PatientIdentityRemoved", "LongitudinalTemporalInformationModified"),
)
CHOICES = {
    "PatientSex": ("M", "F", "O"),
    "PatientIdentityRemoved": ("YES", "NO"),
    "LongitudinalTemporalInformationModified": ("UNMODIFIED", "MODIFIED", "REMOVED"),
}
UNSTATED_METHOD = "Not stated by the source"


def patient_and_study(source: Dataset) -> Dataset:
    dataset = Dataset()
    for keyword in (*IDENTIFIERS, *EMPTY_IF_INVALID, *LEFT_OUT_IF_INVALID):
        if keyword in IDENTIFIERS or _is_valid(source, keyword):
            _copy(source, keyword, dataset)
        elif keyword in EMPTY_IF_INVALID:
            _copy(Dataset(), keyword, dataset)
    if text(source, "DeidentificationMethod"):
        _copy(source, "DeidentificationMethod", dataset)
    if methods := _deidentification_codes(source):
        dataset.DeidentificationMethodCodeSequence = methods
    elif text(dataset, "PatientIdentityRemoved") == "YES" and "DeidentificationMethod" not in dataset:
        dataset.update(tags(DeidentificationMethod=UNSTATED_METHOD))
    return dataset


def stored_value(dataset: Dataset, keyword: str) -> bytes | str:
    """The bytes that were read, where pydicom still has them, and else the text."""
    element: Any = dataset.get_item(keyword)
    value = None if element is None else element.value
    if isinstance(value, PersonName) and value.original_string:
        return value.original_string
    if isinstance(value, bytes):
        return value
    return "\\".join(map(str, value)) if isinstance(value, MultiValue) else str(value or "")


def _copy(source: Dataset, keyword: str, dataset: Dataset) -> None:
    representation, value = dictionary_VR(keyword), stored_value(source, keyword)
    if representation == "PN":
        add_verbatim(dataset, keyword, PersonName(value, validation_mode=config.IGNORE))
    else:
        add_verbatim(dataset, keyword, value if representation in ("SH", "LO") else text(source, keyword))


def _is_valid(source: Dataset, keyword: str) -> bool:
    representation, value = dictionary_VR(keyword), text(source, keyword)
    if representation in ("LO", "PN") and not value.isascii():
        return True  # Its length in characters, and its backslashes, depend on the character set.
    # A dash makes a range of dates, which only a query may hold.
    if not value or "\\" in value or (representation in ("DA", "TM") and "-" in value):
        return False
    with suppress(ValueError):
        validate_value(representation, value, config.RAISE)
        return value in CHOICES.get(keyword, (value,))
    return False


def _deidentification_codes(source: Dataset) -> list[Dataset]:
    keywords = ("CodeValue", "CodingSchemeDesignator", "CodeMeaning")
    items = source.get("DeidentificationMethodCodeSequence") or ()
    codes = [Code(*(str(item.get(keyword) or "") for keyword in keywords)) for item in items]
    return [coded(code)[0] for code in codes if all(code)]
