"""Studies in by C-STORE, and results out."""

import sys

import pytest
from pydicom import uid

from tests.dicom_series import series_of, transcoded
from tests.phantoms import phantom
from tests.service import faulty
from tests.service.harness import eventually, send
from tests.service.studies import PRIVATE_WORDS, SCAN, TOO_LARGE, Study, assert_results_of, blank, dose_report


@pytest.fixture
def process(service):
    """Sends each list of instances over an association of its own, and returns the jobs that they lead to."""
    known = {job["id"] for job in service.jobs()}

    def send_and_wait(*transfers, wait=True):
        for instances in transfers:
            assert not any(send(service.port, instances))
        if wait:
            service.wait_until_idle()
        return [job for job in service.jobs() if job["id"] not in known]

    return send_and_wait


def codes(job):
    return [reason["code"] for reason in job["reasons"]]


def test_a_study_gets_one_result_for_its_best_series_however_often_it_is_sent(process, archive):
    study = Study()
    (job,) = process(study.instances[::-1])
    assert_results_of(study.thin_scan, study.venous, results := archive.of(study.venous))
    assert (job["state"], job["about"]) == ("done", "CT series 3, Abdomen venous, 12 slices of 2.5 mm")
    assert [again["id"] for again in process(study.instances + results)] == [job["id"]]
    recoded = [transcoded(dataset, uid.JPEGLSLossless) for dataset in study.venous]
    assert [again["id"] for again in process(recoded)] == [job["id"]]
    assert archive.of(study.venous) == results


def test_late_slices_lead_to_a_result_that_says_what_it_replaces(process, archive):
    series = series_of(SCAN)
    process(series[:5])
    first, second = process(series[5:])
    earlier, later = archive.of(series)[:3], archive.of(series)[3:]
    assert (first["state"], second["state"], second["replaces"]) == ("replaced", "done", first["id"])
    assert_results_of(SCAN, series, later)
    assert not {each.SeriesInstanceUID for each in earlier} & {each.SeriesInstanceUID for each in later}
    for result in later:
        texts = [str(element.value) for element in result.iterall() if element.VR != "SQ"]
        assert any("Replaces" in text and earlier[0].SeriesInstanceUID in text for text in texts), result.Modality


def test_a_better_series_that_comes_late_replaces_the_result(process, archive):
    study = Study()
    process(study.arterial)
    first, second = process(study.venous)
    assert second["replaces"] == first["id"]
    assert_results_of(study.thin_scan, study.venous, archive.of(study.venous)[3:])


@pytest.mark.parametrize(("scan", "reason"), [(blank(SCAN), "empty"), (TOO_LARGE, "implausible_volume")])
def test_an_empty_or_implausible_mask_is_never_sent(process, service, archive, scan, reason):
    series = series_of(scan)
    (job,) = process(series)
    assert (job["state"], codes(job), sorted(job["outputs"])) == ("withheld", [reason], ["preview", "report"])
    service.http.post(f"/v1/jobs/{job['id']}/retry").raise_for_status()
    assert service.finished(job["id"])["state"] == "withheld"
    assert service.http.get(f"/v1/jobs/{job['id']}/outputs/dicom_seg").status_code == 409
    assert not archive.of(series)


def test_a_study_with_nothing_to_segment_says_why(process, service):
    study = Study()
    (job,) = process([*study.scout, dose_report(study.uid)])
    assert (job["state"], codes(job)) == ("skipped", ["no_volume", "no_volume"])
    assert str(service.spool) not in str(job)


def test_a_scan_that_kills_the_worker_does_not_stop_the_others(process, archive):
    fatal, sound = series_of(phantom((6, 12, faulty.KILLS))), series_of(SCAN)
    killer, other = process(fatal, sound)
    assert (killer["state"], codes(killer), other["state"]) == ("failed", ["crashed"], "done")
    assert_results_of(SCAN, sound, archive.of(sound))


def test_a_refused_output_is_sent_again_and_holds_up_nothing_else(process, service, archive, monkeypatch):
    stuck, other = series_of(SCAN), series_of(SCAN)
    refused = stuck[0].StudyInstanceUID, "SEG"
    monkeypatch.setattr(
        archive, "answer", lambda result: 0xA700 * ((result.StudyInstanceUID, result.Modality) == refused)
    )
    process(stuck, other, wait=False)
    eventually(lambda: len(archive.of(other)) == 3 and len(archive.of(stuck)) == 2)
    errors = eventually(lambda: service.jobs(state="sending")[0]["delivery_errors"])
    assert errors == {archive.address: "dicom_seg: the destination answered with status 0xA700"}
    monkeypatch.undo()
    service.wait_until_idle()
    assert_results_of(SCAN, stuck, archive.of(stuck))


def test_sending_again_adds_no_series(process, service, archive):
    series = series_of(SCAN)
    (job,) = process(series)
    service.http.post(f"/v1/jobs/{job['id']}/retry").raise_for_status()
    assert service.finished(job["id"])["state"] == "done"
    assert archive.of(series)[:3] == archive.of(series)[3:]


def test_nothing_names_the_patient_and_the_spool_is_private(process, service):
    process(series_of(SCAN, SeriesDescription="For Dr Zed"), series_of(SCAN, PixelSpacing=None, SeriesNumber=7))
    metrics, log = service.http.get("/metrics").text, service.log.read_text()
    assert 'slabseg_runs_total{model="bright",outcome="done"}' in metrics
    assert "bright: done" in log
    names = " ".join(map(str, service.spool.rglob("*")))
    for word in (*PRIVATE_WORDS, "Zed", service.token):
        assert word not in metrics + log + names
    assert str(service.spool) not in log
    assert not [word for word in PRIVATE_WORDS if word in str(service.jobs())]
    if sys.platform != "win32":
        assert not [path for path in (service.spool, *service.spool.rglob("*")) if path.stat().st_mode & 0o077]
