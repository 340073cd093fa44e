"""With --wide: every model through each interface, format, size and setting, to find the worst gap."""

import shutil

import pytest

from benchmarks import scans
from benchmarks.processes import SLABSEG, time_process
from runtime import Segmenter, read_scan
from runtime.cli import SAMPLE
from runtime.writers.volume import write_volume
from tests.dicom_series import save_series, series_of

FORMATS = ("nii.gz", "nii", "nrrd", "mha", "dicom")


@pytest.fixture(scope="module", params=[(kind, count) for kind in ("head", "ct") for count in (30, 2000)], ids=str)
def stored(request, source_ct, tmp_path_factory, pytestconfig):
    if not pytestconfig.getoption("wide"):
        pytest.skip("needs --wide")
    kind, count = request.param
    scan = scans.resized(
        *((read_scan(SAMPLE), (count, 256, 256)) if kind == "head" else (source_ct, (count, 512, 512)))
    )
    folder = tmp_path_factory.mktemp("wide")
    for ending in FORMATS[:-1]:
        write_volume(scan, scan.voxels[None], folder / f"scan.{ending}")
    save_series(series_of(scan, Modality="MR" if kind == "head" else "CT"), folder / "scan.dicom")
    yield ("brain",) if kind == "head" else ("liver", "spine"), count, folder
    shutil.rmtree(folder)


@pytest.fixture(params=[0, 1])
def job(request, stored):
    models, count, folder = stored
    if request.param >= len(models):
        pytest.skip("one model reads heads")
    return models[request.param], f"{models[request.param]}, {count} slices", folder


def command(model, scan, threads=2):
    return *SLABSEG, "segment", scan, "--model", model, "--threads", threads, "-o", scan.with_name("mask.nii.gz")


@pytest.mark.parametrize("ending", FORMATS)
def test_command_by_format(timed, job, ending):
    model, title, folder = job
    time_process(
        timed,
        title,
        f"command, {ending}",
        command(model, folder / f"scan.{ending}"),
        rounds=1,
        warm_up=ending == FORMATS[0],
    )


@pytest.mark.parametrize("ending", FORMATS)
def test_api_by_format(timed, job, ending):
    model, title, folder = job
    with Segmenter(model) as segmenter:
        timed(
            title, f"API, {ending}", lambda: segmenter.segment(folder / f"scan.{ending}").save(folder / "mask.nii.gz")
        )


@pytest.mark.parametrize("setting", ["one thread", "no bf16", "cold caches"])
def test_command_by_setting(timed, job, setting, tmp_path):
    model, title, folder = job
    environment = {
        "no bf16": {"ONEDNN_MAX_CPU_ISA": "AVX2"},  # As on a CPU without AVX-512.
        "cold caches": {"SLABSEG_CACHE": tmp_path, "NUMBA_CACHE_DIR": tmp_path},
    }.get(setting, {})
    arguments = command(model, folder / "scan.nii.gz", threads=1 if setting == "one thread" else 2)
    time_process(timed, title, f"command, nii.gz, {setting}", arguments, rounds=1, warm_up=0, **environment)
