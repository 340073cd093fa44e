"""`slabseg serve`: how fast it receives, whether load costs studies or memory, and how soon a result is back."""

import shutil
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numpy as np
import psutil
import pytest

from tests.dicom_series import noise_scan, save_series, series_of
from tests.phantoms import phantom
from tests.processes import need, offline, process_options, run
from tests.service.harness import FREE_PORTS, LOOPBACK, Archive, Service, eventually, save_model
from tests.service.studies import RESULT_KINDS, assert_results_of

SLICES, SENDERS, STUDIES = 320, 8, 100
# pynetdicom installs programs of the same names.
DCMTK = "/usr/bin"
# As installed, both of DCMTK's ends idle for 40 ms at each instance. This variable ends that.
TUNED = {"TCP_NODELAY": 1}
pytestmark = pytest.mark.filterwarnings("ignore:The value length")


def store(port, files, prefix=(), environment=TUNED):
    need(shutil.which("storescu", path=DCMTK), "Debian's dcmtk")
    done = run(*prefix, f"{DCMTK}/storescu", LOOPBACK, port, *files, **environment)
    assert done.returncode == 0, done.stderr


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("model") / "bright.slabseg")


@pytest.fixture(scope="module")
def slices(tmp_path_factory):
    folder = tmp_path_factory.mktemp("slices")
    yield save_series(series_of(noise_scan((SLICES, 512, 512))), folder)
    shutil.rmtree(folder)


@pytest.fixture
def isolated():
    """A command prefix for a network of only loopback, since storescp listens on every address."""
    command = *offline(), "sh", "-c", "ip link set lo up && echo up && exec cat"
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        assert holder.stdout.readline()
        yield "nsenter", "--target", holder.pid, "--user", "--net", "--preserve-credentials"


@pytest.mark.parametrize("receiver", ["slabseg serve", "storescp"])
@pytest.mark.parametrize(
    ("senders", "environment"), [(1, {}), (1, TUNED), (SENDERS, TUNED)], ids=["stock", "one", "many"]
)
def test_receiving(timed, model, slices, isolated, tmp_path, receiver, senders, environment):
    """Only slabseg waits for the disk before it acknowledges."""
    files, spool = slices if environment else slices[:80], tmp_path / "spool"
    with ExitStack() as undo:
        undo.callback(shutil.rmtree, spool)
        if receiver == "storescp":
            spool.mkdir()
            options = process_options(
                *isolated, f"{DCMTK}/storescp", "--fork", "-fe", ".dcm", 11112, cwd=spool, **environment
            )
            undo.callback(undo.enter_context(subprocess.Popen(**options)).kill)
            eventually(lambda: run(*isolated, f"{DCMTK}/echoscu", LOOPBACK, 11112).returncode == 0)
        else:
            undo.enter_context(Service(tmp_path, "--model", model, prefix=isolated, settle_seconds=1000))
        pool = undo.enter_context(ThreadPoolExecutor(senders))

        def send_all():
            list(pool.map(lambda number: store(11112, files[number::senders], isolated, environment), range(senders)))

        setting = "TCP_NODELAY=1" if environment else "as installed"
        _, row = timed(f"receive {len(files)} CT slices from {senders} storescu, {setting}", receiver, send_all)
        row["slices/s"] = round(len(files) / row["seconds"])
        assert len(list(spool.rglob("*.dcm"))) == len(files)


def test_many_studies(timed, model, tmp_path):
    scans = [phantom((12, 128, 100 + number % 20), spacing=(0.3, 0.3, 2)) for number in range(STUDIES)]
    studies = [series_of(scan) for scan in scans]
    files = [save_series(series, tmp_path / f"in/{number}") for number, series in enumerate(studies)]
    megabytes = []
    with Archive() as archive, ThreadPoolExecutor(SENDERS) as pool:

        def take(result):
            if result.Modality == "OT":
                del result.PixelData  # A hundred previews would fill this process.
                megabytes.append(sum(process.memory_info().rss for process in processes) / 1e6)
            return 0

        def send_and_wait():
            list(pool.map(lambda study: store(service.port, study), files))
            service.wait_until_idle(seconds=600)

        archive.answer = take
        with Service(
            tmp_path, *FREE_PORTS, "--model", model, "--send-to", archive.address, settle_seconds=2
        ) as service:
            processes = [parent := psutil.Process(service.process.pid), *parent.children()]
            _, row = timed(f"{STUDIES} small studies from {SENDERS} senders, and back", "slabseg serve", send_and_wait)
    shutil.rmtree(service.spool)
    for scan, series in zip(scans, studies, strict=True):
        assert_results_of(scan, series, archive.of(series))
    early, late = np.median(megabytes[20:30]), np.median(megabytes[-10:])
    row |= {"lost": 0, "MB after 25": round(early), f"MB after {STUDIES - 5}": round(late)}
    assert late < 1.05 * early


@pytest.mark.parametrize("settle", [1, 10])
def test_a_liver_is_back(timed, small_ct, large_ct, tmp_path, settle):
    with Archive() as archive:
        options = *FREE_PORTS, "--model", "liver", "--send-to", archive.address
        with Service(tmp_path, *options, settle_seconds=settle) as service:
            store(service.port, save_series(series_of(small_ct), tmp_path / "warm-up"))
            service.wait_until_idle()
            series = series_of(large_ct)
            store(service.port, save_series(series, tmp_path / "in"))
            time.sleep(settle)

            def wait():
                eventually(lambda: len(archive.of(series)) == len(RESULT_KINDS))

            job = "a 600-slice liver, from its study settling to SEG, SR and preview being stored"
            _, row = timed(job, f"slabseg serve --settle {settle}", wait)
            row["ml"] = round(service.jobs()[-1]["volumes_ml"]["liver"])
    for folder in (tmp_path / "in", service.spool):
        shutil.rmtree(folder)
    assert 800 < row["ml"] < 2500
