"""Matches the scans of one run with the output folder's records, which also hold other runs'."""

from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from runtime.batch.choice import Choice
from runtime.batch.columns import IDENTIFIERS, about_scan
from runtime.batch.find.found import Found
from runtime.batch.journal import Journal
from runtime.batch.measures import Maker
from runtime.batch.names import Namer, scan_id, setup_id
from runtime.batch.record import Record
from runtime.batch.released import adopted, convert_journal
from runtime.batch.worker import Settings
from runtime.caveats import Caveat

NOT_FOUND = Caveat("not_found", "the latest search of its folder did not find this scan")


def open_records(
    journal: Journal, choices: Sequence[Choice], root: Path, settings: Settings, *, labels: list[str], identifiers: bool
) -> list[Record]:
    """One record for each choice, named and described. Those of other runs are brought up to date in the journal."""
    scans = [choice.found for choice in choices]
    convert_journal(journal, {(found.path.relative_to(root).as_posix(), found.series) for found in scans})
    models = [Maker(model.spec.name, model.sha256) for model in settings.models]
    setup, secret = setup_id([model.sha256 for model in models], settings.labels), journal.secret
    by_scan: defaultdict[str, dict[str, Record]] = defaultdict(dict)
    for record in journal.records():
        by_scan[record.scan_id][record.setup] = record

    with journal.all_or_nothing():
        own = []
        for found in scans:
            known = by_scan[scan_id(found)]
            about = about_scan(found, root, secret=secret, identifiers=identifiers)
            if setup not in known and len(models) == 1 and not settings.labels:
                _adopt(journal, known, found, models[0], setup)
            own.append(known.setdefault(setup, Record(scan_id=scan_id(found), setup=setup, models=models)))
            own[-1].root, own[-1].about, own[-1].labels = str(root), about, labels
            for record in known.values():
                _locate(record, like=own[-1])
        everything = [record for known in by_scan.values() for record in known.values()]
        _name(own, scans, everything, root=root, folder=journal.folder)
        found_ids, own_records = {record.scan_id for record in own}, set(own)
        for record in everything:
            is_gone = record.root == str(root) and record.scan_id not in found_ids
            record.notes = [note for note in record.notes if note != NOT_FOUND] + [NOT_FOUND] * is_gone
            # Such a row says nothing that still holds.
            if record not in own_records and not record.written and (is_gone or record.status == "pending"):
                journal.forget([record])
            else:
                journal.save(record)
    return own


def _adopt(journal: Journal, known: dict[str, Record], found: Found, model: Maker, setup: str) -> None:
    for old in list(known.values()):
        if record := adopted(old, found, model, setup):
            journal.forget([known.pop(old.setup)])
            known[setup] = record


def _locate(record: Record, *, like: Record) -> None:
    """Release 0.1.0 kept nothing about the scan, and another run's row may lack the identifiers now asked for."""
    if not record.root:
        record.root, record.about = like.root, like.about
    record.about = record.about | {column: like.about[column] for column in IDENTIFIERS if column in like.about}


def _name(own: list[Record], scans: list[Found], everything: list[Record], *, root: Path, folder: Path) -> None:
    """A stem is held only once a file has it."""
    named = [record for record in everything if record.written]
    namer = Namer(
        [model.name for model in own[0].models],
        own[0].setup,
        own=[record.stem for record in named if record.setup == own[0].setup],
        taken=[*(record.stem for record in named), *(path.name for path in folder.iterdir())],
    )
    for record, found in zip(own, scans, strict=True):
        if not record.written:
            record.stem = namer.stem(found, root)
