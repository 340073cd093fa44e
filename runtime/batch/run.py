"""A batch from start to end: find, resume, segment, report."""

import sys
from collections import Counter
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from pathlib import Path

from runtime.batch.find.folders import find_scans
from runtime.batch.find.found import Found
from runtime.batch.journal import Journal, fingerprint, open_journal
from runtime.batch.local import run_here
from runtime.batch.names import ENDINGS, is_output, output_stem
from runtime.batch.worker import Job, Outcome, Settings
from runtime.errors import SegmentationError
from runtime.model.file import Model
from runtime.support.spreadsheet import write_csv

TABLE = "volumes.csv"


def run_batch(folder: Path, output: Path, settings: Settings, also: Sequence[str], ray_address: str | None) -> None:
    """Raises at the end if any scan failed."""
    root, table = folder.resolve(), output / TABLE
    _say("looking for scans")
    found = find_scans(root, ignore=is_output)
    if not found:
        raise SegmentationError(f"{folder} holds no scan")
    with open_journal(output.resolve()) as journal:
        jobs = [_job(scan, root, settings.model, also, journal) for scan in found]
        outcomes = {job.stem: _known_outcome(job, journal) for job in jobs}
        pending = journal.in_order([job for job in jobs if outcomes[job.stem].status == "pending"])
        _say(f"found {len(jobs)}: {_tally(outcomes)}")
        # After a kill, the last run's table would describe masks that have been replaced since.
        table.unlink(missing_ok=True)
        try:
            if pending:
                with closing(_run(map(journal.begin, pending), len(pending), settings, ray_address)) as results:
                    for number, (job, outcome) in enumerate(results, 1):
                        journal.end(job, outcome)
                        outcomes[job.stem] = outcome
                        _say(f"[{number}/{len(pending)}] {_describe(job, outcome)}")
        finally:
            _write_table(table, root, settings.model.spec.labels, jobs, outcomes)
    print(f"{_tally(outcomes)}; wrote {table}")
    counts = Counter(outcome.status for outcome in outcomes.values())
    if counts["failed"]:
        raise SegmentationError(f"{counts['failed']} of {counts['failed'] + counts['done']} scans failed")
    if not counts["done"]:
        raise SegmentationError(f"{folder} holds no volume to segment")


def _job(found: Found, root: Path, model: Model, also: Sequence[str], journal: Journal) -> Job:
    stem = output_stem(found, root, model.spec.name)
    drafts = {kind: journal.drafts / f"{stem}{ENDINGS[kind]}" for kind in ("mask", *also)}
    return Job(stem, found, fingerprint(model.sha256, found.on_disk), drafts)


def _known_outcome(job: Job, journal: Journal) -> Outcome:
    if job.found.skipped:
        return Outcome("skipped", warnings=[job.found.skipped])
    return journal.finished(job) or Outcome("pending")


def _run(
    jobs: Iterator[Job], count: int, settings: Settings, ray_address: str | None
) -> Generator[tuple[Job, Outcome], None, None]:
    if ray_address is None:
        return run_here(jobs, settings)
    from runtime.batch.cluster import run_on_cluster

    return run_on_cluster(jobs, count, settings, ray_address)


def _write_table(path: Path, root: Path, labels: Sequence[str], jobs: list[Job], outcomes: dict[str, Outcome]) -> None:
    def row(job: Job) -> list[object]:
        outcome = outcomes[job.stem]
        mask = job.drafts["mask"].name if outcome.status == "done" else None
        volumes = [round(outcome.volumes_ml[label], 3) if mask else None for label in labels]
        scan = job.found.path.relative_to(root).as_posix()
        return [scan, job.found.series, outcome.status, mask, *volumes, " | ".join(outcome.warnings), outcome.error]

    header = ["scan", "series", "status", "mask", *(f"{label}_ml" for label in labels), "warnings", "error"]
    write_csv(path, header, map(row, jobs))


def _describe(job: Job, outcome: Outcome) -> str:
    """Progress often ends up in a log, so only an error names its scan."""
    if outcome.status == "done":
        return ", ".join(f"{label}: {millilitres:.1f} ml" for label, millilitres in outcome.volumes_ml.items())
    path = str(job.found.path)
    return f"error: {outcome.error}" if path in outcome.error else f"error: {path}: {outcome.error}"


def _tally(outcomes: dict[str, Outcome]) -> str:
    counts = Counter(outcome.status for outcome in outcomes.values())
    return ", ".join(f"{count} {status}" for status, count in sorted(counts.items()))


def _say(line: str) -> None:
    print(line, file=sys.stderr, flush=True)
