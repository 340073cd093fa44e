"""A record as its files now stand. Users may change them at any time, also those of runs that they never repeat."""

from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from runtime.batch.measures import Measures
from runtime.batch.outputs import UNREADABLE, content
from runtime.batch.record import Record
from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.readers import read_scan

MASK_MISSING = Caveat("mask_missing", "the mask has been moved or deleted")
MASK_UNREADABLE = Caveat("mask_unreadable", "the mask could not be opened, to check that it is unchanged")
EDITED = Caveat("edited", "the mask was edited after the model made it")


def audited(record: Record, folder: Path) -> Record:
    """A copy, to be shown and not stored."""
    if record.result and record.mask_sha256:
        record = _with_mask_checked(record, record.result, folder / record.file_name("mask"))
    left = [kind for kind in record.written if not (record.result and record.is_current(kind))]
    if left := [kind.replace("_", "-") for kind in left if (folder / record.file_name(kind)).exists()]:
        outdated = Caveat("outdated", f"these files are of an earlier result: {', '.join(left)}")
        record = replace(record, notes=[*record.notes, outdated])
    return record


def _with_mask_checked(record: Record, measures: Measures, mask: Path) -> Record:
    if (now := content(mask)) == record.mask_sha256:
        return record
    if now is None:
        return replace(record, mask_sha256=None, notes=[*record.notes, MASK_MISSING])
    if now == UNREADABLE:
        return replace(record, notes=[*record.notes, MASK_UNREADABLE])
    if now in record.written.get("mask", ()):
        return replace(record, status="pending")
    revision = record.revision + 1
    corrected = _measured_alone(measures, mask)
    return replace(record, status="edited", measures=corrected, revision=revision, revisions={"mask": revision})


def _measured_alone(measures: Measures, path: Path) -> Measures:
    """Without the scan there are only volumes."""
    organs = []
    with suppress(ScanError):
        mask = read_scan(path)
        for organ in measures.organs:
            millilitres = np.count_nonzero(mask.voxels == organ.value) * mask.voxel_ml
            organs.append(organ._replace(ml=millilitres, mean=None, cut_off=None))
    warnings = [text for text in measures.warnings if text.code not in ("absent", "cut_off", "edited")]
    kept = [text for text in warnings if text not in measures.reasons]
    return replace(measures, organs=organs, warnings=[*kept, EDITED], reasons=(), doubt=None)
