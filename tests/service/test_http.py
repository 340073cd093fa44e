"""The HTTP interface, as a client in any language meets it."""

import shutil
import socket
import zipfile
from contextlib import ExitStack

import httpx
import numpy as np
import pytest
from pydicom import dcmread

from runtime import read_scan
from tests.dicom_series import enhanced_of, save_series, series_of
from tests.phantoms import threshold_result
from tests.processes import ROOT, need, run
from tests.service import faulty
from tests.service.harness import LOOPBACK, eventually
from tests.service.studies import SCAN, TOO_LARGE, Study, blank, mask_in


def assert_mask_of(scan, content):
    mask = read_scan(content)
    assert content.startswith(b"\x1f\x8b")
    np.testing.assert_array_equal(mask.voxels, scan.voxels > 50)
    np.testing.assert_allclose(mask.affine, scan.affine, atol=1e-4)


def problem(reply):
    return reply.status_code, reply.json()["code"]


def zipped(datasets, folder):
    with zipfile.ZipFile(path := folder / "study.zip", "w") as archive:
        for file in save_series(datasets, folder / "dicom"):
            archive.write(file, f"study/{file.name}")
    return path


def open_request(service, target, length, body=b""):
    """A connection on which a POST has begun."""
    connection = socket.create_connection((LOOPBACK, httpx.URL(service.url).port), timeout=30)
    head = f"POST {target} HTTP/1.1\r\nHost: x\r\nAuthorization: Bearer {service.token}\r\nContent-Length: {length}"
    connection.sendall(f"{head}\r\n\r\n".encode() + body)
    return connection


def spool_contents(service):
    return sorted(service.spool.glob("*/*"))


@pytest.mark.parametrize("form", ["scan.nii.gz", "scan.nii", "scan.nrrd", "scan.mha", "zip", "enhanced"])
def test_one_call_returns_the_mask_of_any_format_and_keeps_nothing(service, tmp_path, form):
    if form == "zip":
        path = zipped(series_of(SCAN), tmp_path)
    elif form == "enhanced":
        (path,) = save_series([enhanced_of(series_of(SCAN))], tmp_path)
    else:
        threshold_result(SCAN).save_masked(path := tmp_path / form)
    before = spool_contents(service)
    reply = service.http.post("/v1/segment?model=bright", content=path.read_bytes())
    assert reply.status_code == 200, reply.text
    assert_mask_of(SCAN, reply.content)
    assert spool_contents(service) == before


def test_a_series_of_a_zip_is_chosen(service, tmp_path):
    study = Study()
    content = zipped(study.instances, tmp_path).read_bytes()
    reply = service.http.post("/v1/segment", content=content)
    assert problem(reply) == (422, "scan")
    assert "2 volumes" in reply.text
    assert_mask_of(study.thick_scan, service.http.post("/v1/segment?series=2", content=content).content)


def test_an_implausible_mask_comes_only_on_request_and_an_empty_one_with_a_warning(service, scan_file):
    content = scan_file(TOO_LARGE).read_bytes()
    reply = service.http.post("/v1/segment", content=content)
    assert problem(reply) == (422, "implausible")
    assert [reason["code"] for reason in reply.json()["reasons"]] == ["implausible_volume"]
    reply = service.http.post("/v1/segment?accept_implausible=true", content=content)
    assert_mask_of(TOO_LARGE, reply.content)
    assert "implausible_volume" in reply.headers["Slabseg-Warnings"]
    reply = service.http.post("/v1/segment", content=scan_file(blank(SCAN)).read_bytes())
    assert "absent" in reply.headers["Slabseg-Warnings"]


def test_a_job_is_submitted_watched_fetched_and_deleted(service, archive, tmp_path):
    series = series_of(SCAN)
    job = service.finished(service.submit(zipped(series, tmp_path), also=["dicom_seg", "mesh"]))
    path = f"/v1/jobs/{job['id']}"
    assert job["state"] == "done"
    assert job["volumes_ml"] == {"bright": pytest.approx((SCAN.voxels > 50).sum() * SCAN.voxel_ml)}
    outputs = {kind: service.http.get(f"{path}/outputs/{kind}").raise_for_status() for kind in job["outputs"]}
    assert outputs.keys() == {"mask", "report", "preview", "dicom_seg", "mesh"}
    assert outputs["preview"].headers["Content-Type"] == "image/png"
    assert_mask_of(SCAN, outputs["mask"].content)
    (tmp_path / "seg.dcm").write_bytes(outputs["dicom_seg"].content)
    np.testing.assert_array_equal(mask_in(dcmread(tmp_path / "seg.dcm"), series), SCAN.voxels > 50)
    assert not archive.of(series)
    assert (
        problem(service.http.post(f"{path}/cancel")) == problem(service.http.post(f"{path}/retry")) == (409, "conflict")
    )
    assert problem(service.http.get(f"{path}/outputs/..%2Fupload")) == (404, "not_found")
    assert service.http.delete(path).status_code == 204
    assert problem(service.http.get(path)) == (404, "not_found")


def test_running_and_queued_jobs_are_cancelled_and_retried(service, scan_file):
    running = service.submit(scan_file(width=faulty.WAITS_TO_BE_CANCELLED))
    service.wait_for_state(running, "running")
    queued = service.submit(scan_file())
    assert problem(service.http.get(f"/v1/jobs/{queued}/outputs/mask")) == (409, "conflict")
    assert problem(service.http.delete(f"/v1/jobs/{queued}")) == (409, "conflict")
    for job_id in (queued, running):
        assert service.http.post(f"/v1/jobs/{job_id}/cancel").json()["state"] == "cancelled"
    service.http.post(f"/v1/jobs/{queued}/retry")
    assert [service.finished(job_id)["state"] for job_id in (queued, running)] == ["done", "cancelled"]


def test_a_client_that_hangs_up_cancels_its_call(service, scan_file):
    before, content = spool_contents(service), scan_file(width=faulty.WAITS_TO_BE_CANCELLED).read_bytes()
    with open_request(service, "/v1/segment", len(content), content):
        eventually(lambda: service.jobs(state="running"))
    eventually(lambda: spool_contents(service) == before, seconds=15)


@pytest.mark.parametrize(
    ("target", "options", "expected"),
    [
        ("/v1/segment", {"content": b"not a scan"}, (422, "scan")),
        ("/v1/segment", {"content": b""}, (400, "bad_request")),
        ("/v1/segment", {"files": {"scan": b"data"}}, (415, "multipart")),
        ("/v1/segment?model=liver", {"content": b"data"}, (404, "unknown_model")),
        ("/v1/jobs?also=nothing", {"content": b"data"}, (400, "bad_request")),
        ("/v1/jobs", {"content": bytes(2**20 + 1)}, (413, "too_large")),
        ("/v1/jobs", {"content": [bytes(2**19)] * 3}, (413, "too_large")),
    ],
)
def test_a_bad_request_is_told_why_and_leaves_nothing(service, target, options, expected):
    before, reply = spool_contents(service), service.http.post(target, **options)
    assert problem(reply) == expected
    assert str(service.spool) not in reply.text
    assert spool_contents(service) == before


def test_a_request_cannot_name_a_file_of_the_server(service, model, scan_file):
    reply = service.http.post("/v1/segment", params={"model": model}, content=scan_file().read_bytes())
    assert problem(reply) == (404, "unknown_model")
    for name in (service.spool / "token", "../../token", "token"):
        fields = "type: uint8\ndimension: 3\nsizes: 2 2 2\nspacings: 1 1 1\nencoding: raw\n"
        reply = service.http.post("/v1/segment", content=f"NRRD0004\n{fields}data file: {name}\n\n")
        assert problem(reply) == (422, "scan")


def test_uploads_are_bounded_and_stalled_clients_are_dropped(service, scan_file):
    with ExitStack() as opened:
        silent = opened.enter_context(socket.create_connection((LOOPBACK, httpx.URL(service.url).port), timeout=30))
        silent.sendall(b"GET / HT")
        stalled = [opened.enter_context(open_request(service, "/v1/jobs", 100, b"start")) for _ in range(2)]
        eventually(lambda: len(list(service.spool.glob("scratch/*"))) == 2)
        reply = service.http.post("/v1/jobs", content=b"data")
        assert (*problem(reply), reply.headers["Retry-After"]) == (503, "busy", "10")
        assert [connection.recv(12) for connection in stalled] == [b"HTTP/1.1 408"] * 2
        assert silent.recv(1) == b""
    assert service.finished(service.submit(scan_file()))["state"] == "done"


def test_every_route_but_health_needs_the_token(service):
    description = service.http.get("/openapi.json").json()
    routes = [(method, path) for path, methods in description["paths"].items() for method in methods]
    assert {("post", "/v1/segment"), ("get", "/metrics"), ("get", "/v1/jobs/{job_id}/outputs/{kind}")} < set(routes)
    with httpx.Client(base_url=service.url, trust_env=False) as stranger:
        assert stranger.get("/health").json() == {"status": "ok"}
        for method, path in {*routes, ("get", "/openapi.json")} - {("get", "/health")}:
            for header in ("", "Bearer", f"Bearer {service.token[:-1]}", f"Basic {service.token}", "Bearer é"):
                reply = stranger.request(method, path, headers={"Authorization": header.encode()})
                assert problem(reply) == (401, "unauthorised")
    assert service.http.get("/docs").status_code == service.http.get("/redoc").status_code == 404


@pytest.mark.parametrize(
    "headers", [{"Origin": "http://other.example"}, {"Origin": "null"}, {"Sec-Fetch-Site": "same-site"}]
)
def test_other_sites_are_refused_even_with_the_token(service, headers):
    reply = service.http.get("/v1/jobs", headers=headers)
    assert problem(reply) == (403, "cross_site")
    assert not [name for name in reply.headers if name.startswith("access-control") or name == "set-cookie"]
    assert service.http.get("/v1/jobs", headers={"Origin": service.url}).status_code == 200


def test_the_java_example(service, scan_file, tmp_path):
    need(shutil.which("javac"), "a Java development kit")
    assert run("javac", "-d", tmp_path, ROOT / "examples/Segment.java").returncode == 0
    command = "java", "-cp", tmp_path, "Segment", service.url, "bright"
    done = run(*command, scan_file(), tmp_path / "mask.nii.gz", SLABSEG_TOKEN=service.token)
    assert done.returncode == 0, done.stderr
    assert_mask_of(SCAN, (tmp_path / "mask.nii.gz").read_bytes())
    done = run(*command, scan_file(TOO_LARGE), tmp_path / "refused.nii.gz", SLABSEG_TOKEN=service.token)
    assert (done.returncode, "implausible" in done.stderr) == (1, True)
    assert not (tmp_path / "refused.nii.gz").exists()
