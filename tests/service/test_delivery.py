"""A courier, with results made in this process."""

import ssl
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest
from pydicom import uid

from runtime import read_scan
from runtime.service.jobs import Findings, Job, State
from runtime.service.settings.sections import USUAL_DICOM_KINDS
from tests.dicom_series import series_of
from tests.phantoms import threshold_result
from tests.service.harness import LOOPBACK, Archive, free_port, make_certificate
from tests.service.studies import SCAN, assert_results_of

SERIES = series_of(SCAN)


@pytest.fixture(scope="module")
def outputs():
    result = threshold_result(read_scan(SERIES))
    return {kind: result.to_bytes(kind) for kind in USUAL_DICOM_KINDS}


@pytest.fixture
def deliver(make_core, outputs):
    """Starts with these destinations, lets each courier try once, and returns the one job."""

    def try_once(*destinations):
        core = make_core(destination=destinations)
        if not core.store.get("1"):
            findings = Findings(outputs=list(outputs))
            core.store.put(
                job := Job(id="1", study="s", source="dicom", state=State.SENDING, model="m", findings=findings)
            )
            core.spool.results(job).mkdir(parents=True)
            for kind, content in outputs.items():
                core.spool.output(job, kind).write_bytes(content)
        for courier in core.couriers:
            courier.deliver_next()
        return core.store.get("1")

    return try_once


def test_a_destination_that_is_down_holds_up_no_other_and_its_address_can_be_corrected(deliver):
    with Archive() as first, Archive(syntaxes=[uid.ImplicitVRLittleEndian]) as second:
        wrong = f"PACS@{LOOPBACK}:{free_port()}"
        job = deliver({"dicom": wrong}, {"dicom": first.address, "outputs": ["dicom_sr"]})
        assert (job.state, job.delivery_errors) == (State.SENDING, {wrong: "no connection"})
        job = deliver({"dicom": second.address}, {"dicom": first.address, "outputs": ["dicom_sr"]})
    assert (job.state, job.delivery_errors) == (State.DONE, {})
    assert [result.Modality for result in first.stored] == ["SR"]
    assert_results_of(SCAN, SERIES, second.stored)


def test_a_result_that_met_no_destination_needs_no_replacing(deliver):
    assert not deliver({"dicom": f"PACS@{LOOPBACK}:{free_port()}"}).exposed


@pytest.mark.parametrize(("status", "state"), [(0xB000, "done"), (0x0111, "done"), (0xC000, "sending")])
def test_a_warning_counts_as_stored(deliver, status, state):
    with Archive() as archive:
        archive.answer = lambda _: status
        assert deliver({"dicom": archive.address}).state == state


def test_tls_goes_only_to_a_trusted_destination(deliver, tmp_path):
    (certificate, key), (other, _) = make_certificate(tmp_path, "pacs"), make_certificate(tmp_path, "other")
    context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    context.load_cert_chain(certificate, key)
    with Archive(tls=context) as archive:
        job = deliver({"dicom": archive.address, "tls": True, "ca": other})
        assert "not trusted" in job.delivery_errors[archive.address]
        assert not archive.stored
        assert deliver({"dicom": archive.address, "tls": True, "ca": certificate}).state == State.DONE


@contextmanager
def web_server(status, media_type, body):
    """Yields its URL, and the paths that it is asked for."""
    paths = []

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            paths.append(self.path)
            self.rfile.read(int(self.headers["Content-Length"]))
            self.send_response(status)
            self.send_header("Content-Type", media_type)
            self.send_header("Location", "/elsewhere")
            self.end_headers()
            self.wfile.write(body)

    with HTTPServer((LOOPBACK, 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{LOOPBACK}:{server.server_port}/web", paths
        server.shutdown()


@pytest.mark.parametrize(
    ("status", "media_type", "body", "state"),
    [
        (200, "application/dicom+xml", b"<NativeDicomModel/>", "done"),
        (202, "application/dicom+json", b'{"00081199": {"Value": [{}]}}', "done"),
        (202, "application/dicom+json", b'{"00081198": {"Value": [{}]}}', "sending"),
        (200, "text/html", b"<h1>Sign in</h1>", "sending"),
        (307, "text/html", b"", "sending"),
        (409, "text/plain", b"Quill^Ottoline is locked", "sending"),
    ],
)
def test_only_a_dicomweb_confirmation_counts(deliver, monkeypatch, status, media_type, body, state):
    monkeypatch.setenv("HTTP_PROXY", f"http://{LOOPBACK}:{free_port()}")
    with web_server(status, media_type, body) as (url, paths):
        job = deliver({"dicomweb": url})
    assert (job.state, paths) == (state, ["/web/studies"] * 3)
    assert "Quill" not in str(job.delivery_errors)
