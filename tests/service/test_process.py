"""The service as a process: its start, its limits on time, and its end."""

import signal
import ssl
import sys
from contextlib import suppress

import psutil
import pytest

from tests.dicom_series import series_of
from tests.processes import run
from tests.service import faulty
from tests.service.harness import FREE_PORTS, Service, eventually, make_certificate, send
from tests.service.studies import SCAN


def has_ended(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() == psutil.STATUS_ZOMBIE
    return True


@pytest.mark.skipif(sys.platform == "win32", reason="Windows has no SIGTERM")
def test_an_upload_over_tls_outlasts_a_kill_a_stop_and_a_hanging_neighbour(model, scan_file, tmp_path):
    certificate, key = make_certificate(tmp_path, "service")
    options = {"module": "tests.service.faulty", "verify": ssl.create_default_context(cafile=certificate)}
    settings = {"http": {"certificate": certificate, "key": key}, "max_queue": 2}
    with Service(tmp_path, *FREE_PORTS, "--model", model, **options, **settings) as service:
        assert service.url.startswith("https://")
        hanging, token = service.submit(scan_file(width=faulty.HANGS)), service.token
        service.wait_for_state(hanging, "running")
        sound = service.submit(scan_file())
        assert service.http.post("/v1/jobs", content=b"more").json()["code"] == "queue_full"
        assert service.http.get("/health").status_code == 503

        children = psutil.Process(service.process.pid).children()
        service.kill()
        eventually(lambda: children and all(map(has_ended, children)), seconds=10)
        service.start()
        assert (service.finished(sound)["state"], service.token) == ("done", token)

        service.wait_for_state(hanging, "running")
        service.process.send_signal(signal.SIGTERM)
        assert service.process.wait(20) == 0
        service.kill()
        service.config.write_text(service.config.read_text() + "max_job_seconds = 0.3\nkeep_hours = 0\n")
        service.start()
        assert service.finished(hanging)["reasons"][0]["code"] == "timeout"
        eventually(lambda: [job["id"] for job in service.jobs()] == [hanging])
        assert len(list(service.spool.glob("studies/*"))) == 1
    assert "Traceback" not in service.log.read_text()


@pytest.mark.parametrize(
    ("fault", "cause"), [("port", "cannot listen on"), ("spool", "another service"), ("model", "neither a file")]
)
def test_a_failed_start_is_one_line(service, tmp_path, fault, cause):
    faults = {
        "port": ("--dicom", f"127.0.0.1:{service.port}"),
        "spool": ("--spool", service.spool),
        "model": ("--model", "none"),
    }
    done = run(sys.executable, "-m", "runtime", "serve", *FREE_PORTS, "--spool", tmp_path, *faults[fault])
    assert done.returncode and cause in done.stderr and done.stderr.count("\n") == 1, done.stderr
    assert not any(send(service.port, series_of(SCAN)))
    service.wait_until_idle()
