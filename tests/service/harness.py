"""A service in a process of its own, and the peers that talk to it."""

import json
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import httpx
from pydicom import dcmread, uid
from pynetdicom import AE, AllStoragePresentationContexts, evt

from runtime.model.limits import LabelLimits, Limits
from runtime.service.delivery.senders import steady_connection
from tests import archives
from tests.processes import process_options, run

LOOPBACK = "127.0.0.1"
FREE_PORTS = ("--dicom", f"{LOOPBACK}:0", "--http", f"{LOOPBACK}:0")
MAX_ML = 20


def save_model(path):
    """The threshold model, for which a mask of over MAX_ML is implausible."""
    limits = Limits(shell_mm=1e6, removed_share=1, labels=(LabelLimits(max_ml=MAX_ML),))
    with mock.patch.object(archives, "THRESHOLD_SPEC", replace(archives.THRESHOLD_SPEC, limits=limits)):
        return archives.save_threshold_model(path)


def eventually(condition, seconds=90):
    """The first true value of `condition()`."""
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.03)
    return value


def free_port():
    with socket.create_server((LOOPBACK, 0)) as listener:
        return listener.getsockname()[1]


def make_certificate(folder, name):
    """One that signs itself, for loopback. Returns its file and its key's."""
    certificate, key = folder / f"{name}.pem", folder / f"{name}.key"
    request = f"req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN={name} -days 2"
    names = ("-addext", f"subjectAltName=IP:{LOOPBACK}")
    done = run("openssl", *request.split(), *names, "-out", certificate, "-keyout", key)
    assert done.returncode == 0, done.stderr
    return certificate, key


def toml(**settings):
    """A dict is a table, and a list of dicts a list of tables."""

    def spelled(value):
        if isinstance(value, dict):
            return f"{{{', '.join(f'{name} = {spelled(inner)}' for name, inner in value.items())}}}"
        return f"[{', '.join(map(spelled, value))}]" if isinstance(value, list) else json.dumps(value, default=str)

    return "".join(f"{name} = {spelled(value)}\n" for name, value in settings.items())


class Service:
    """`settings` go into its configuration file, and `options` on its command line."""

    def __init__(self, folder, *options, module="runtime", prefix=(), environment=(), verify=True, **settings):
        self.spool, self.log, self.config = folder / "spool", folder / "service.log", folder / "slabseg.toml"
        self.config.write_text(toml(**{"spool": "spool", "min_free_mb": 1, "settle_seconds": 0.5} | settings))
        self.command = *prefix, sys.executable, "-m", module, "serve", "--config", self.config, *options
        self.environment, self.verify = {"SLABSEG_TOKEN": None, **dict(environment)}, verify

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            options = process_options(*self.command, **self.environment)
            self.process = subprocess.Popen(**options, stdout=subprocess.PIPE, stderr=log)
        self.said = {}
        while "HTTP" not in self.said:
            line = self.process.stdout.readline()
            assert line, self.log.read_text()
            self.said.update([line.strip().split(": ", 1)])
        self.port, self.url = int(self.said["DICOM"].rpartition(":")[2]), self.said["HTTP"]
        self.token = (
            self.environment["SLABSEG_TOKEN"] or Path(self.said["token"].removeprefix("in ")).read_text().strip()
        )
        headers = {"Authorization": f"Bearer {self.token}"}
        self.http = httpx.Client(base_url=self.url, headers=headers, timeout=90, trust_env=False, verify=self.verify)
        return self

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()
        self.http.close()

    def jobs(self, **query):
        """The oldest first."""
        return self.http.get("/v1/jobs", params={"limit": 1000} | query).json()["jobs"][::-1]

    def wait_until_idle(self, seconds=90):
        eventually(lambda: not self.jobs(state=["receiving", "queued", "running", "sending"], limit=1), seconds)

    def submit(self, path, **query):
        reply = self.http.post("/v1/jobs", params=query, content=path.read_bytes())
        assert reply.status_code == 202, reply.text
        return reply.json()["id"]

    def finished(self, job_id):
        return self.http.get(f"/v1/jobs/{job_id}", params={"wait": 80}).json()

    def wait_for_state(self, job_id, state):
        eventually(lambda: self.http.get(f"/v1/jobs/{job_id}").json()["state"] == state)


def associate(port, datasets=(), title="SCANNER", called="SLABSEG", tls=None):
    entity = AE(title)
    entity.add_requested_context("1.2.840.10008.1.1")
    for sop_class, syntax in {(each.SOPClassUID, each.file_meta.TransferSyntaxUID) for each in datasets}:
        entity.add_requested_context(sop_class, syntax)
    handlers = [(evt.EVT_CONN_OPEN, steady_connection)]
    return entity.associate(LOOPBACK, port, ae_title=called, tls_args=tls and (tls, LOOPBACK), evt_handlers=handlers)


def send(port, datasets, **options):
    """Each instance's status, over one association."""
    association = associate(port, datasets, **options)
    assert association.is_established
    statuses = [association.send_c_store(dataset).get("Status") for dataset in datasets]
    association.release()
    return statuses


class Archive:
    """A destination. It stores what `answer(dataset)` gives a status of 0, and keeps repeats."""

    def __init__(self, port=0, syntaxes=(uid.ExplicitVRLittleEndian,), tls=None):
        self.stored, self.answer, self._entity = [], lambda dataset: 0, AE("PACS")
        for context in AllStoragePresentationContexts:
            if any(word in context.abstract_syntax.name for word in ("Segmentation", "SR", "Secondary", "RT Struct")):
                self._entity.add_supported_context(context.abstract_syntax, list(syntaxes))
        handlers = [(evt.EVT_C_STORE, self._store)]
        server = self._entity.start_server((LOOPBACK, port), block=False, evt_handlers=handlers, ssl_context=tls)
        self.address = f"PACS@{LOOPBACK}:{server.server_address[1]}"

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._entity.shutdown()

    def of(self, series):
        return [result for result in self.stored if result.StudyInstanceUID == series[0].StudyInstanceUID]

    def _store(self, event):
        dataset = event.dataset
        dataset.file_meta = event.file_meta
        if not (status := self.answer(dataset)):
            self.stored.append(dataset)
        return status


def spooled_instances(spool):
    return [dcmread(path) for path in spool.glob("studies/*/series/*/*.dcm")]
