"""What the table says about a scan itself, from its path and headers."""

import hmac
import json
from pathlib import Path

from runtime.batch.find.found import Found
from runtime.batch.rules import thickness_of
from runtime.readers.description import Identifiers

SPACING = ("spacing_x_mm", "spacing_y_mm", "spacing_z_mm")
IDENTIFIERS = ("patient_id", "accession_number", "study_date", "study_uid", "series_uid", "series_description")
_PSEUDONYM_DIGITS = 16


def about_scan(found: Found, root: Path, *, secret: bytes, identifiers: bool) -> dict[str, object]:
    about: dict[str, object] = {
        "scan": found.path.relative_to(root).as_posix(),
        "series": found.series,
        "archive": root.name,
    }
    if info := found.info:
        about |= pseudonyms(info.identifiers, secret)
        about |= {"modality": info.modality, "slice_thickness_mm": round(thickness_of(info), 4)}
        about |= {column: round(float(mm), 4) for column, mm in zip(SPACING, info.spacing, strict=True)}
        if identifiers:
            tags = vars(info.identifiers) | {"series_description": info.description}
            about |= {column: tags[column] for column in IDENTIFIERS}
    return about


def pseudonyms(tags: Identifiers, secret: bytes) -> dict[str, str]:
    """A plain hash of a patient ID could be undone by trying every ID. A keyed one cannot.

    A study's includes its patient's, since an anonymiser may give several patients the same UIDs.
    """
    patient = ""
    if tags.patient_id:
        patient = _keyed("P", [tags.patient_id, tags.patient_id_issuer], secret)
    elif tags.patient_name and tags.patient_birth_date:
        patient = _keyed("P", ["", tags.patient_name, tags.patient_birth_date], secret)
    return {"patient": patient, "study": tags.study_uid and _keyed("S", [patient, tags.study_uid], secret)}


def _keyed(letter: str, values: list[str], secret: bytes) -> str:
    """The letter also keeps a spreadsheet from taking the digits for a number."""
    return letter + hmac.new(secret, json.dumps([letter, values]).encode(), "sha256").hexdigest()[:_PSEUDONYM_DIGITS]
