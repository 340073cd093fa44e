"""The jobs' states and the spool, with outcomes made up in the worker's place."""

import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import SegmentationError
from runtime.service.core import Core
from runtime.service.intake import Place
from runtime.service.jobs import Findings, Job, Outcome, State
from runtime.service.ledger import MAX_STARTS, Ledger
from runtime.service.refusals import RefusalError
from runtime.service.spool import Spool
from runtime.service.store import Store

PACS = [{"dicom": "PACS@127.0.0.1:1"}]


def surveyed(ledger, version, study="s"):
    """A study settles, and its survey chooses one job."""
    ledger.open_study(study)
    ledger.settle_study(study)
    survey = ledger.claim()
    job = Job(study=study, source="dicom", state=State.QUEUED, model="m", slot="m", fingerprint=str(version))
    ledger.finish(survey, Outcome(state=State.DONE, chosen=[job]))


def result(version):
    return Outcome(state=State.DONE, identity=f"result {version}", series_uid=f"1.{version}", findings=Findings())


def mark_sent(store, job_id):
    job = store.get(job_id)
    job.exposed = True
    store.put(job, State.DONE)


def states(core):
    return [job.state for job in core.store.in_state(*State)]


@given(st.lists(st.sampled_from(["grow", "resend", "work", "fail", "deliver", "restart"]), max_size=25))
def test_whatever_happens_each_version_is_sent_at_most_once_in_order_and_the_last_is_sent(steps):
    store, spool = Store(":memory:"), Spool(None)
    ledger = Ledger(store, spool, has_destinations=True)
    version, sent = 0, []
    surveyed(ledger, version)
    for step in [*steps, "grow", "work", "deliver"]:
        if step in ("grow", "resend"):
            surveyed(ledger, version := version + (step == "grow"))
        elif step == "deliver":
            for job in store.in_state(State.SENDING):
                if not ledger.is_held(job):
                    assert job.replaces == (sent[-1].id if sent else None)
                    mark_sent(store, job.id)
                    sent.append(job)
        elif job := ledger.claim():
            if step == "restart":
                ledger = Ledger(store, spool, has_destinations=True)
                ledger.requeue_interrupted()
            else:
                ledger.finish(job, result(job.fingerprint) if step == "work" else Outcome.failure("scan", "a gap"))
    versions = [int(job.fingerprint) for job in sent]
    assert versions == sorted(set(versions))
    assert versions[-1] == version


def test_a_failure_after_a_sent_result_says_that_the_result_stands(make_core):
    core = make_core(destination=PACS)
    surveyed(core.ledger, 1)
    core.ledger.finish(first := core.ledger.claim(), result(1))
    mark_sent(core.store, first.id)
    surveyed(core.ledger, 2)
    core.ledger.finish(second := core.ledger.claim(), Outcome.failure("scan", "a gap"))
    assert states(core) == [State.DONE, State.FAILED]
    assert [warning.code for warning in core.store.get(second.id).findings.warnings] == ["earlier_result_sent"]


def test_a_survey_is_repeated_if_a_slice_arrives_while_it_runs(make_core):
    core = make_core()
    core.ledger.open_study("s")
    core.ledger.settle_study("s")
    survey = core.ledger.claim()
    core.ledger.open_study("s")
    core.ledger.finish(survey, Outcome(state=State.SKIPPED))
    assert states(core) == [State.RECEIVING]


def test_a_scan_that_takes_the_service_down_goes_last_and_fails_in_the_end(make_core):
    core = make_core()
    fatal, other = (Job(study=name, source="upload", state=State.QUEUED, model="m") for name in "ab")
    core.store.put(fatal)
    core.store.put(other)
    assert core.ledger.claim().id == fatal.id
    core = make_core()
    core.ledger.finish(claimed := core.ledger.claim(), Outcome(state=State.DONE))
    assert claimed.id == other.id
    for _ in range(MAX_STARTS - 1):
        assert core.ledger.claim().id == fatal.id
        core = make_core()
    assert states(core) == [State.FAILED, State.DONE]


@pytest.mark.parametrize(
    ("state", "exposed", "kept_a_day", "kept_a_week"),
    [
        (State.DONE, True, False, False),
        (State.SKIPPED, False, False, False),
        (State.DONE, False, True, False),
        (State.WITHHELD, False, True, False),
        (State.FAILED, False, True, False),
        (State.SENDING, True, True, True),
        (State.QUEUED, False, True, True),
    ],
)
def test_how_long_a_study_is_kept(make_core, monkeypatch, state, exposed, kept_a_day, kept_a_week):
    core = make_core()
    core.spool.series("s").mkdir(parents=True)
    core.store.put(job := Job(study="s", source="dicom", state=state, model="m", exposed=exposed, about="Quill"))
    for hours, kept in ((23.9, True), (24.1, kept_a_day), (168.1, kept_a_week)):
        monkeypatch.setattr("time.time", lambda hours=hours: job.updated.timestamp() + hours * 3600)
        core.janitor.sweep()
        assert bool(states(core)) == core.spool.series("s").exists() == kept
    on_disk = b"".join(path.read_bytes() for path in core.spool.root.rglob("*") if path.is_file())
    assert (b"Quill" in on_disk) == kept_a_week


def test_a_study_in_a_workers_hands_is_not_deleted(make_core):
    core = make_core()
    surveyed(core.ledger, 1)
    job = core.ledger.claim()
    core.ledger.cancel(job.id)
    with pytest.raises(RefusalError, match="not finished"):
        core.janitor.delete(job.id)
    core.ledger.finish(job, result(1))
    assert states(core) == [State.CANCELLED]
    core.janitor.delete(job.id)
    assert not states(core)


def test_a_start_clears_up_what_was_never_acknowledged_and_finds_studies_without_a_record(make_core):
    core = make_core()
    core.intake.add_instance(Place("study", "series", "instance"), [b"data"])
    core.store.delete(core.store.of_study("study")[0])
    core.spool.draft().write_bytes(b"half")
    core.spool.upload("orphan").parent.mkdir()
    core = make_core()
    assert states(core) == [State.RECEIVING]
    assert [path.name for path in core.spool.root.glob("*/*")] == ["study"]


def test_a_spool_has_one_service(make_core):
    with pytest.raises(SegmentationError, match="another service"):
        Core(make_core().config)


def test_a_folder_with_other_uses_is_left_alone(make_core, tmp_path):
    (tmp_path / "spool/scratch").mkdir(parents=True)
    with pytest.raises(SegmentationError, match="is no spool"):
        make_core()
    assert [path.name for path in (tmp_path / "spool").iterdir()] == ["scratch"]


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no modes")
def test_an_empty_folder_is_made_private(make_core, tmp_path):
    (tmp_path / "spool").mkdir(mode=0o755)
    assert make_core().spool.root.stat().st_mode & 0o777 == 0o700
