import pytest

from runtime.service.core import Core
from runtime.service.settings.config import load_config
from tests.archives import save_nifti
from tests.phantoms import phantom
from tests.service.harness import FREE_PORTS, Archive, Service, save_model
from tests.service.studies import SCAN


@pytest.fixture(scope="package")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model") / "bright.slabseg")


@pytest.fixture(scope="package")
def archive():
    with Archive() as archive:
        yield archive


@pytest.fixture(scope="package")
def service(tmp_path_factory, model, archive):
    """Starting takes seconds, so most tests share this one. Each uses studies of its own."""
    options = *FREE_PORTS, "--model", model, "--send-to", archive.address
    limits = {"max_upload_mb": 1, "max_uploads": 2, "idle_seconds": 2}
    folder = tmp_path_factory.mktemp("service")
    with Service(folder, *options, module="tests.service.faulty", http=limits, max_retry_seconds=1) as service:
        yield service


@pytest.fixture
def scan_file(tmp_path):
    """Saves the usual scan, another one, or one of a width that stands for a fault."""

    def save(scan=SCAN, width=None):
        scan = phantom((6, 12, width)) if width else scan
        return save_nifti(scan, tmp_path / f"{len(list(tmp_path.iterdir()))}.nii.gz")

    return save


@pytest.fixture
def make_core(tmp_path):
    """The service's parts in this process, with no worker and no thread."""
    cores = []

    def make(**settings):
        for core in cores:
            core.close()
        cores[:] = [Core(load_config(None, {"spool": tmp_path / "spool", "min_free_mb": 1} | settings))]
        return cores[0]

    yield make
    for core in cores:
        core.close()
