"""With --wide: imported models, several models, each output, batches and the service, on a short and a long scan."""

import shutil

import pytest

from benchmarks import scans
from benchmarks.formats import save_as
from benchmarks.processes import SLABSEG, time_process
from benchmarks.test_imports import INTENSITIES
from benchmarks.test_service import store
from runtime import Segmenter, read_scan
from runtime.writers.kinds import KINDS
from tests import oracles
from tests.archives import table
from tests.service.harness import FREE_PORTS, Archive, Service, eventually
from tests.service.studies import RESULT_KINDS

pytestmark = pytest.mark.filterwarnings("ignore:The value length")
BOTH = ("liver", "spine")
# The chest's liver and vertebrae, whichever its number of slices.
USUAL_ML = {"liver": (800, 1400), "vertebrae": (250, 650)}


@pytest.fixture(scope="module", params=[30, 2000])
def study(request, source_ct, tmp_path_factory):
    """Its number of slices, its DICOM series in a folder of its own, and the same scan as a NIfTI file."""
    if not request.config.getoption("wide"):
        pytest.skip("needs --wide")
    scan, folder = scans.resized(source_ct, (request.param, 512, 512)), tmp_path_factory.mktemp("study")
    (folder / "archive").mkdir()
    yield request.param, save_as("dicom", scan, folder / "archive"), save_as("nii.gz", scan, folder)
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def narrow_nnunet(tmp_path_factory):
    """So narrow that the work around the network shows. It learnt on phantoms, which gives it smooth masks."""
    oracles.need_oracles()
    root, plans, data_set = tmp_path_factory.mktemp("nnunet"), oracles.plans_for(), oracles.data_set_for()
    checkpoint = oracles.train(root, plans, data_set)
    plans = oracles.plans_for((96, 96, 96), spacing=(3, 3, 3))
    plans["foreground_intensity_properties_per_channel"] = {"0": INTENSITIES}
    folder = oracles.write_results(root / "results", plans, data_set, [checkpoint])
    return oracles.imported(folder, root / "model.slabseg", "--no-mirroring", "--orientation", "RAS")


@pytest.fixture(params=["warm", "cold"])
def caches(request, tmp_path):
    """Its name, and the environment for it."""
    cold = {"SLABSEG_CACHE": tmp_path / "cache", "NUMBA_CACHE_DIR": tmp_path / "cache"}
    return request.param, cold if request.param == "cold" else {}


def is_usual(volumes_ml):
    return all(USUAL_ML[name][0] < float(ml) < USUAL_ML[name][1] for name, ml in volumes_ml.items())


def time_command(timed, study, caches, job, *words):
    (count, *_), (state, environment) = study, caches
    warm_up = int(state == "warm" and count == 30)
    time_process(timed, f"{job}, {count} slices", state, (*SLABSEG, *words), rounds=1, warm_up=warm_up, **environment)


def test_an_imported_model(timed, study, caches, narrow_nnunet, tmp_path):
    mask = tmp_path / "mask.nii.gz"
    time_command(timed, study, caches, "narrow nnU-Net", "segment", study[1], "--model", narrow_nnunet, "-o", mask)
    assert read_scan(mask).voxels.any()


def test_two_models(timed, study, caches, tmp_path):
    words = ["segment", study[1], "--model", "liver", "--model", "spine", "--accept-implausible"]
    time_command(timed, study, caches, "liver and spine", *words, "-o", tmp_path / "mask.nii.gz")
    mask = read_scan(tmp_path / "mask.nii.gz")
    assert is_usual({"liver": (mask.voxels == 1).sum() * mask.voxel_ml}) and mask.voxels.max() == 2


def test_a_batch(timed, study, caches, tmp_path):
    (count, series, _), (state, environment) = study, caches
    command = (*SLABSEG, "batch", series.parent, "--model", "liver", "-o", tmp_path / "out")
    time_process(timed, f"batch of one liver, {count} slices", state, command, rounds=1, warm_up=0, **environment)
    (row,) = table(tmp_path / "out")
    assert is_usual({"liver": row["liver_ml"]})


@pytest.fixture(scope="module")
def result(study):
    with Segmenter(BOTH) as segmenter:
        return segmenter.segment(study[1], accept_implausible=True)


@pytest.mark.parametrize("name", [name for name, kind in KINDS.items() if not kind.needs_probabilities])
def test_an_output(timed, study, result, name, tmp_path):
    path = tmp_path / f"out{KINDS[name].usual_ending}"
    job = f"an output of liver and spine, {study[0]} slices"
    _, row = timed(job, name, lambda: result.save_as(name, path), warm_up=int(study[0] == 30))
    row["MB"] = round(path.stat().st_size / 1e6, 1)
    path.unlink()


def test_probabilities(timed, study, tmp_path):
    path = tmp_path / "probabilities.nii.gz"
    words = "segment", study[1], "--model", "liver", "--probabilities", path
    time_command(timed, study, ("warm", {}), "liver's probabilities", *words)
    assert path.stat().st_size > 100_000
    path.unlink()


def test_the_service_over_http(timed, study, caches, tmp_path):
    (count, _, file), (state, environment) = study, caches
    # As a file, since httpx takes quadratic time to send one large block of bytes.
    with (
        Service(tmp_path, *FREE_PORTS, "--model", "liver", environment=environment) as service,
        file.open("rb") as content,
    ):
        reply, _ = timed(
            f"a first liver over HTTP, {count} slices",
            state,
            lambda: service.http.post("/v1/segment", params={"model": "liver"}, content=content),
        )
    mask = read_scan(reply.content)
    assert is_usual({"liver": mask.voxels.sum() * mask.voxel_ml})


def test_the_service_over_dicom(timed, study, caches, tmp_path):
    (count, series, _), (state, environment) = study, caches
    with Archive() as archive:
        options = *FREE_PORTS, "--model", "liver", "--send-to", archive.address
        with Service(tmp_path, *options, environment=environment, settle_seconds=1) as service:

            def there_and_back():
                store(service.port, sorted(series.iterdir()))
                eventually(lambda: len(archive.stored) == len(RESULT_KINDS))

            timed(f"a first liver from a PACS and back, settling for 1 s, {count} slices", state, there_and_back)
            assert is_usual(service.jobs()[-1]["volumes_ml"])
    shutil.rmtree(service.spool)
