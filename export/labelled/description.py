"""A labelled folder's `dataset.json`, read as it is meant or refused with the cause."""

import json
import re
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any
from unicodedata import normalize

from export.errors import TrainingError

MAX_LABELS = 255
# Words in a channel's name. Cone-beam CT is left out, as its values are not Hounsfield units.
_CT = re.compile(r"(NC|NE|CE|LD|HR|DE|4D)?CT(A|V|P|U|PA|CA)?|CCTA|HU")
_MR = re.compile(r"MR.*|T[12].*|FLAIR|DWI|DTI|ADC|SWI|PDW?|STIR|TOF|BOLD|FMRI|EPI|DCE|MP2?RAGE")
_OTHER = re.compile(r"PE?T|SUV|SPECT|CONE")


@dataclass(frozen=True)
class Description:
    """`channels` are names, in the files' order. `labels` maps each value above zero to its name, in rising order."""

    channels: tuple[str, ...]
    labels: dict[int, str]
    patients: dict[str, str]


def read_description(path: Path) -> Description:
    try:
        fields = json.loads(path.read_bytes(), object_pairs_hook=_without_repeats)
    except OSError as error:
        raise TrainingError(f"cannot read {path}: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise TrainingError(f"{path} is not valid JSON: {error}") from error
    try:
        return _described(fields)
    except ValueError as error:
        raise TrainingError(f"{path} {error}") from error


def modality_of(channel: str) -> str:
    """CT or MR where a word of the name says so, as in "CTA" or "ct_arterial". Otherwise the name, in capitals."""
    name = normalize("NFKC", channel).strip().upper()
    words = re.findall(r"[A-Z0-9]+", name)
    kinds = {kind for kind, word in (("CT", _CT), ("MR", _MR), (name, _OTHER)) if any(map(word.fullmatch, words))}
    return kinds.pop() if len(kinds) == 1 else name


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    fields: dict[str, Any] = {}
    for key, value in pairs:
        if key in fields and fields[key] != value:
            raise ValueError(f'"{key}" is given twice')
        fields[key] = value
    return fields


def _described(fields: Any) -> Description:
    if not isinstance(fields, dict):
        raise ValueError("must hold one JSON object")
    fields = _without_repeats([(re.sub(r"[ -]", "_", key.strip().lower()), value) for key, value in fields.items()])
    channels, labels = fields.get("channel_names") or fields.get("modality"), fields.get("labels")
    if not (isinstance(channels, dict) and isinstance(labels, dict)):
        raise ValueError('must have the tables "channel_names" (or "modality") and "labels"')
    # A list of patients that went unread would let validation see training patients.
    if "patients" not in fields:
        tables = [key for key, value in fields.items() if isinstance(value, dict | list)]
        for misspelt in get_close_matches("patients", tables, n=1, cutoff=0.7):
            raise ValueError(f'has "{misspelt}", which is not read: name it "patients"')
    return Description(_channels(channels), _labels(labels), _patients(fields.get("patients", {})))


def _channels(table: dict[str, Any]) -> tuple[str, ...]:
    names = {_whole_number(key): name for key, name in table.items()}
    if len(table) > 1 and set(names) != set(range(len(table))):
        raise ValueError("must number its channels 0, 1, ...")
    if not all(isinstance(name, str) and name.strip() for name in table.values()):
        raise ValueError("must give each channel a name")
    return tuple(names[number].strip() for number in sorted(names, key=lambda number: number or 0))


def _labels(table: dict[str, Any]) -> dict[int, str]:
    # nnU-Net maps names to values, and the Decathlon values to names.
    keys_are_values = all(map(_is_number, table)) and not all(map(_is_number, table.values()))
    labels: dict[int, str] = {}
    for name, given in ((name, key) for key, name in table.items()) if keys_are_values else table.items():
        name = str(name).strip()
        if isinstance(given, list) and len(given) > 1:
            raise ValueError(f'makes "{name}" a region of several values, which is not supported')
        value = _whole_number(given[0] if isinstance(given, list) and given else given)
        if value is None:
            raise ValueError(f'gives the label "{name}" the value {given}, which is not a whole number from 0 up')
        if name.lower() == "ignore":
            raise ValueError(f'has an "{name}" label, and partly labelled scans are not supported')
        if name.lower() == "background" and value:
            raise ValueError(f"gives the background the value {value}; it must be 0")
        if value in labels or name in labels.values():
            raise ValueError(f'must give each label a name and a value of its own, unlike "{name}"')
        labels[value] = name
    labels.pop(0, None)
    if not 0 < len(labels) <= MAX_LABELS:
        raise ValueError(f"must have 1 to {MAX_LABELS} labels with a value above 0")
    return dict(sorted(labels.items()))


def _patients(table: Any) -> dict[str, str]:
    if not isinstance(table, dict) or not all(isinstance(patient, str | int) for patient in table.values()):
        raise ValueError('must give "patients" as a table from each case to its patient: {"case_01": "a"}')
    return {case.strip(): str(patient).strip() for case, patient in table.items()}


def _is_number(given: object) -> bool:
    return bool(re.fullmatch(r"[-+]?\d+(\.\d*)?", str(given).strip()))


def _whole_number(given: object) -> int | None:
    whole = re.fullmatch(r"(\d{1,9})(\.0*)?", str(given).strip())
    return int(whole[1]) if whole else None
