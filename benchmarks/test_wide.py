"""With --wide: every model through each interface, format, size and setting, to find the worst gap."""

import shutil
from functools import lru_cache

import pytest

from benchmarks import scans
from benchmarks.formats import FORMATS, save_as
from benchmarks.processes import AVX2, SLABSEG, expected_precision, time_process
from runtime import Segmenter, read_scan
from runtime.sample import SAMPLE

MODELS = {"MR": ("brain",), "CT": ("liver", "spine")}
WAYS = ("command", "API")
SETTINGS = ("API, one thread", "command, one thread", "command, AVX2", "command, cold")
CASES = [
    (model, (modality, count), kind, way)
    for modality, models in MODELS.items()
    for count in (30, 2000)
    for kind in FORMATS
    for model in models
    for way in WAYS + SETTINGS * (kind == "nii.gz")
    if (modality, kind) != ("CT", "png")  # PNG holds no negative values.
]


@pytest.fixture(scope="module")
def stored(source_ct, tmp_path_factory, pytestconfig):
    """One scan and one file at a time, since each can take a gigabyte."""
    if not pytestconfig.getoption("wide"):
        pytest.skip("needs --wide")
    folder = tmp_path_factory.mktemp("wide")

    @lru_cache(1)
    def resized(modality, count):
        source, side = (read_scan(SAMPLE), 256) if modality == "MR" else (source_ct, 512)
        return scans.resized(source, (count, side, side))

    @lru_cache(1)
    def saved(size, kind):
        shutil.rmtree(folder)
        folder.mkdir()
        scan = resized(*size)
        return save_as(kind, scan, folder, size[0]), scan.spacing if kind == "png" else None

    yield saved
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def source_ml(source_ct):
    return lru_cache(
        lambda model: sum(Segmenter(model).segment(SAMPLE if model == "brain" else source_ct).volumes_ml.values())
    )


@pytest.mark.parametrize(("model", "size", "kind", "way"), CASES, ids=str)
def test_wide(timed, stored, source_ml, tmp_path, model, size, kind, way):
    (path, spacing), mask, job = stored(size, kind), tmp_path / "mask.nii.gz", f"{model}, {size[1]} slices"
    if way.startswith("API"):
        with Segmenter(model, device="cpu", threads=1 if "one thread" in way else None) as segmenter:
            source = (lambda: read_scan(path, spacing=spacing)) if spacing else lambda: path
            timed(
                job,
                f"{kind}, {way}",
                lambda: segmenter.segment(source(), accept_implausible=True).save(mask),
                warm_up=size[1] == 30,
            )
    else:
        environment = {
            "command, AVX2": AVX2,
            "command, cold": {"SLABSEG_CACHE": tmp_path, "NUMBA_CACHE_DIR": tmp_path},
        }.get(way, {})
        command = [*SLABSEG, "segment", path, "--model", model, "--device", "cpu", "--accept-implausible", "-o", mask]
        command += ["--threads", 1] * ("one thread" in way) + (["--spacing", *spacing] if spacing else [])
        warm_up = size[1] == 30 and "cold" not in way
        said = time_process(timed, job, f"{kind}, {way}", command, rounds=1, warm_up=warm_up, **environment)
        assert said.endswith(f"with openvino on cpu in {expected_precision(model, 'AVX2' in way)}")
    written = read_scan(mask)
    # Thick slices, and those that stand in for their neighbours, blur an outline but keep about its volume.
    assert written.voxels.sum() * written.voxel_ml == pytest.approx(source_ml(model), rel=0.25)
