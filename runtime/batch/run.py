"""A batch from start to end: find, resume, segment, report."""

from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from runtime.batch.audit import audited
from runtime.batch.choice import Choice, choose_scans, list_choices
from runtime.batch.journal import Journal, open_journal
from runtime.batch.ledger import open_records
from runtime.batch.local import run_here
from runtime.batch.outputs import publish, publish_summary
from runtime.batch.page import PAGE, write_page
from runtime.batch.plan import Planner
from runtime.batch.record import Record
from runtime.batch.rules import SeriesRules
from runtime.batch.table import TABLE, write_table
from runtime.batch.worker import Job, Outcome, Settings
from runtime.caveats import Caveat
from runtime.errors import ImplausibleError, SegmentationError
from runtime.support.long_paths import real_path, unlimited
from runtime.support.terminal import say

NOT_CHOSEN = Caveat("not_chosen", "the latest run did not choose this series")


@dataclass(frozen=True, kw_only=True)
class Batch:
    """`also` are kinds of output. With `identifiers`, the table gets real ones beside the pseudonyms."""

    folder: Path
    settings: Settings
    rules: SeriesRules = field(default_factory=SeriesRules)
    also: Sequence[str] = ()
    identifiers: bool = False
    ray_address: str | None = None


def dry_run(batch: Batch) -> None:
    root = real_path(batch.folder)
    list_choices(choose_scans(root, batch.rules, batch.settings.chosen_labels().values()), root)


def run_batch(batch: Batch, output: Path) -> int:
    """The exit status. Raises at the end if any scan failed."""
    root, settings, labels = real_path(batch.folder), batch.settings, batch.settings.chosen_labels()
    choices = choose_scans(root, batch.rules, labels.values())
    with open_journal(unlimited(real_path(output))) as journal:
        records = open_records(journal, choices, root, settings, labels=[*labels], identifiers=batch.identifiers)
        jobs = _plan(journal, batch, records, choices)
        say(f"found {len(records)}: {_tally(records)}", to_stderr=True)
        try:
            if jobs:
                # After a kill, the last run's table would describe masks that have been replaced since.
                _summarise(journal, batch, records)
                _work(journal, batch, jobs)
        finally:
            summaries = _summarise(journal, batch, records)
    if summaries[0] != TABLE:
        say(f"{output / TABLE} was left alone: it is not as a batch wrote it, or it is open", to_stderr=True)
    say(f"{_tally(records)}; wrote {' and '.join(str(output / name) for name in summaries)}")
    return _exit_status([record for record in records if record.status != "skipped"], batch.folder)


def _plan(journal: Journal, batch: Batch, records: list[Record], choices: list[Choice]) -> dict[Record, Job]:
    planner = Planner(folder=journal.folder, drafts=journal.drafts, settings=batch.settings, also=batch.also)
    jobs = {}
    for record, (found, objection) in zip(records, choices, strict=True):
        if objection and record.result:
            record.notes, record.error = [NOT_CHOSEN], ""
        elif objection:
            record.status, record.notes, record.error, record.unsuited = "skipped", [objection], "", ""
        elif job := planner.job(record, found):
            jobs[record] = job
    with journal.all_or_nothing():
        journal.save(*records)
    return jobs


def _work(journal: Journal, batch: Batch, jobs: dict[Record, Job]) -> None:
    # Scans that were begun before go last, the latest first, so one that kills the process holds up no other.
    order = sorted(jobs, key=lambda record: (record.begun > 0, -record.begun))
    by_stem, last_turn = {record.stem: record for record in jobs}, max(record.begun for record in jobs)

    def begin() -> Iterator[Job]:
        for turn, record in enumerate(order, start=last_turn + 1):
            record.begun = turn
            journal.save(record)
            yield jobs[record]

    with closing(_run(begin(), len(jobs), batch)) as results:
        for number, (job, outcome) in enumerate(results, start=1):
            publish(journal, by_stem[job.stem], job, outcome, batch.settings)
            say(f"[{number}/{len(jobs)}] {_describe(by_stem[job.stem], job)}", to_stderr=True)


def _run(jobs: Iterator[Job], count: int, batch: Batch) -> Generator[tuple[Job, Outcome], None, None]:
    if batch.ray_address is None:
        return run_here(jobs, batch.settings)
    from runtime.batch.cluster import run_on_cluster

    return run_on_cluster(jobs, count, batch.settings, batch.ray_address)


def _summarise(journal: Journal, batch: Batch, own: list[Record]) -> list[str]:
    """The names of the table, and of the page if there is any preview. This run's rows come last."""
    places = {(record.scan_id, record.setup): place for place, record in enumerate(own)}

    def order(record: Record) -> tuple[object, ...]:
        place = places.get((record.scan_id, record.setup), -1)
        return place, record.models, record.root, str(record.about.get("scan")), record.stem

    records = [audited(record, journal.folder) for record in sorted(journal.records(), key=order)]
    paths = [publish_summary(journal, TABLE, partial(write_table, records=records, identifiers=batch.identifiers))]
    if any("preview" in record.written for record in records):
        paths.append(publish_summary(journal, PAGE, partial(write_page, records=records, folder=journal.folder)))
    return [path.name for path in paths]


def _exit_status(tried: list[Record], folder: Path) -> int:
    if not tried:
        raise SegmentationError(f"{folder} holds no volume to segment")
    if failed := sum(bool(record.error) for record in tried):
        raise SegmentationError(f"{failed} of {len(tried)} scans failed")
    if implausible := sum(record.status == "implausible" for record in tried):
        say(f"{implausible} of {len(tried)} masks are implausible: see their previews", to_stderr=True)
        return ImplausibleError.exit_status
    return 0


def _describe(record: Record, job: Job) -> str:
    """Progress often ends up in a log, so only an error names its scan."""
    if record.error:
        path = str(job.found.path)
        return f"error: {record.error}" if path in record.error else f"error: {path}: {record.error}"
    if record.status not in ("done", "edited"):
        return f"{record.status}: {'; '.join(record.result.reasons if record.result else record.notes)}"
    return ("edited; " if record.status == "edited" else "") + record.summary


def _tally(records: list[Record]) -> str:
    counts = Counter(record.status for record in records)
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))
