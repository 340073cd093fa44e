"""Output folders of release 0.1.0. Its journal held a scan's name, its volumes, and one digest of model and input."""

import csv
import hashlib
import io
import json
import shutil
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from runtime.batch.find.found import Found
from runtime.batch.inputs import fingerprint
from runtime.batch.journal import STATE_FOLDER, Journal
from runtime.batch.measures import Maker, Measured, Measures
from runtime.batch.names import plain, scan_and_tag
from runtime.batch.outputs import content
from runtime.batch.record import Record
from runtime.batch.table import TABLE
from runtime.caveats import Caveat

VERSION = "0.1.0"
SUPERSEDED = Caveat(
    "superseded", f"slabseg {VERSION} made it with another model file, or before the scan's files changed"
)
_CODES_BY_WORDS = {"was found": "absent", "is cut off": "cut_off", "random weights": "random_weights"}
_NEVER_A_DIGEST = "changed"
_NTFS_TICK_NS = 100  # A folder that was copied there has its dates rounded.


def convert_journal(journal: Journal, found_now: set[tuple[str, str]]) -> None:
    """`found_now` are the paths and series that this run is about to give rows of its own."""
    if not journal.database.execute("SELECT 1 FROM sqlite_master WHERE name = 'scans'").fetchone():
        return
    rows = journal.database.execute("SELECT stem, fingerprint, outputs, outcome FROM scans WHERE outcome IS NOT NULL")
    records = [_record(journal.folder, *row) for row in rows.fetchall()]
    with journal.all_or_nothing():
        unfinished = _take_over_table(journal, {record.file_name("mask"): record for record in records})
        journal.save(*records, *(r for r in unfinished if (r.about["scan"], r.about["series"]) not in found_now))
        journal.database.execute("DROP TABLE scans")


def adopted(record: Record, found: Found, model: Maker, setup: str) -> Record | None:
    """The record as one of `setup`, if it is 0.1.0's result for this very scan and model."""
    if record.setup != _setup(plain(model.name)[:14]) or not record.measures:
        return None
    states = [(str(path), _state(path, "st_size", "st_mtime_ns", "st_ctime_ns")) for path in found.on_disk]
    if record.fingerprint != hashlib.sha256(json.dumps([model.sha256, states]).encode()).hexdigest():
        record.notes = [SUPERSEDED]
        return None
    measures = replace(
        record.measures, models=[model], organs=[organ._replace(model=model.name) for organ in record.measures.organs]
    )
    return replace(record, setup=setup, models=[model], measures=measures, fingerprint=fingerprint(found.on_disk))


def _setup(tag: str) -> str:
    return f"{VERSION} {tag}"


def _record(folder: Path, stem: str, old_fingerprint: str, outputs: str, outcome_json: str) -> Record:
    (scan, tag), outcome = scan_and_tag(stem) or ("", ""), json.loads(outcome_json)
    volumes = outcome["volumes_ml"]
    record = Record(
        scan_id=scan,
        setup=_setup(tag),
        stem=stem,
        models=[Maker(tag)],
        labels=list(volumes),
        status="done",
        fingerprint=old_fingerprint,
        measures=Measures(
            organs=[Measured(value, name, tag, ml) for value, (name, ml) in enumerate(volumes.items(), start=1)],
            models=[Maker(tag)],
            version=VERSION,
            warnings=list(map(_caveat, outcome["warnings"])),
        ),
    )
    for name, state in json.loads(outputs).items():
        kind = name.replace("-", "_")
        path = folder / record.file_name(kind)
        digest = state and _has_size_and_date(path, *state) and content(path)
        record.written[kind], record.revisions[kind] = [digest or _NEVER_A_DIGEST], record.revision
    record.mask_sha256 = record.written["mask"][0]
    return record


def _has_size_and_date(path: Path, size: int, modified_ns: int) -> bool:
    now = _state(path, "st_size", "st_mtime_ns")
    return now is not None and now[0] == size and abs(now[1] - modified_ns) < _NTFS_TICK_NS


def _caveat(warning: str) -> Caveat:
    return Caveat(next((code for words, code in _CODES_BY_WORDS.items() if words in warning), "note"), warning)


def _take_over_table(journal: Journal, by_mask: Mapping[str, Record]) -> list[Record]:
    """If nobody has changed it, it becomes ours to replace. Returns its rows that have no mask."""
    path, rows = journal.folder / TABLE, []
    with suppress(OSError, UnicodeError, csv.Error):
        rows = list(csv.DictReader(io.StringIO(path.read_bytes().decode("utf-8-sig"), newline="")))
    for row in rows:
        if record := by_mask.get(row.get("mask") or ""):
            record.about = {"scan": row.get("scan"), "series": row.get("series")}
    if not rows or not all(_is_as_written(row, by_mask) for row in rows):
        return []
    # A change to an error's text would not show.
    shutil.copyfile(path, journal.folder / STATE_FOLDER / f"volumes-{VERSION}.csv")
    journal.remember(TABLE, [content(path)])
    return [
        Record(
            scan_id="",
            setup=_setup(f"row {number}"),
            models=[],
            about={"scan": row["scan"], "series": row["series"]},
            status=row["status"],  # type: ignore[arg-type]
            notes=[_caveat(row["warnings"])] if row["warnings"] else [],
            error=row["error"],
        )
        for number, row in enumerate(rows)
        if not row["mask"]
    ]


def _is_as_written(row: dict[Any, Any], by_mask: Mapping[str, Record]) -> bool:
    columns, cells = list(row), list(row.values())
    if columns[:4] != ["scan", "series", "status", "mask"] or columns[-2:] != ["warnings", "error"] or None in cells:
        return False
    if not all(column.endswith("_ml") for column in columns[4:-2]):
        return False
    if row["status"] != "done":
        return row["status"] in ("failed", "skipped", "pending") and not any(cells[3:-2])
    if not (record := by_mask.get(row["mask"])) or not record.measures:
        return False
    volumes = [str(round(organ.ml, 3)) for organ in record.measures.organs]
    return cells[4:] == [*volumes, " | ".join(record.measures.warnings), ""]


def _state(path: Path, *fields: str) -> list[int] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return [getattr(status, field) for field in fields]
