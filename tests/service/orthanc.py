"""A real PACS. It cannot be told to listen on loopback alone, so it runs only where there is no other network."""

import io
import socket
import subprocess
from contextlib import suppress

import httpx
from pydicom import dcmread

from tests.processes import process_options
from tests.service.harness import LOOPBACK, eventually
from tests.service.studies import RESULT_KINDS

DICOMWEB_PLUGIN = "/usr/share/orthanc/plugins/libOrthancDicomWeb.so"


def assert_isolated():
    assert [name for _, name in socket.if_nameindex() if not _is_down(name)] == ["lo"]


def _is_down(interface):
    return "UP" not in subprocess.check_output(["ip", "-brief", "link", "show", interface], text=True)


class Orthanc:
    """It reads the folder's orthanc.json, and keeps its studies there from one start to the next."""

    def __init__(self, folder, command=("Orthanc", "orthanc.json")):
        self._folder, self._command = folder, command
        self.http = httpx.Client(base_url=f"http://{LOOPBACK}:8042", timeout=60, trust_env=False)

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.kill()

    def start(self):
        assert_isolated()
        with (self._folder / "orthanc.log").open("a") as log:
            options = process_options(*self._command, cwd=self._folder, TCP_NODELAY=1)
            self._process = subprocess.Popen(**options, stdout=log, stderr=log)
        eventually(self._answers, seconds=30)
        return self

    def kill(self):
        self._process.kill()
        self._process.wait()

    def add(self, datasets):
        """Returns Orthanc's ID for their study."""
        for dataset in datasets:
            dataset.save_as(content := io.BytesIO(), enforce_file_format=True)
            study = self.http.post("/instances", content=content.getvalue()).json()["ParentStudy"]
        return study

    def forward(self, study):
        """Whether the service acknowledged every instance."""
        return self.http.post("/modalities/slabseg/store", json=[study]).is_success

    def results(self, originals):
        """All that their study holds besides them."""
        query = {"Level": "Instance", "Query": {"StudyInstanceUID": originals[0].StudyInstanceUID}, "Expand": True}
        known = {dataset.SOPInstanceUID for dataset in originals}
        found = self.http.post("/tools/find", json=query).json()
        added = [each["ID"] for each in found if each["MainDicomTags"]["SOPInstanceUID"] not in known]
        return [dcmread(io.BytesIO(self.http.get(f"/instances/{name}/file").content)) for name in added]

    def has_results(self, originals):
        return len(self.results(originals)) >= len(RESULT_KINDS)

    def _answers(self):
        with suppress(httpx.TransportError):
            return self.http.get("/system").is_success
