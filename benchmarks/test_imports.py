"""Imported models beside their own tools: whole processes, on one trunk, with the same weights.

The networks have the real ones' sizes and plans. Their weights are random, which changes no arithmetic.
"""

import sys
from contextlib import closing
from functools import partial
from itertools import chain

import pytest
import torch

from benchmarks import scans
from benchmarks.processes import SLABSEG, time_process
from export.importers.totalsegmentator import TASKS
from runtime import Scan
from runtime.backends import open_backend
from runtime.model.file import Model, relative_error
from runtime.writers.volume import write_volume
from tests import oracles
from tests.processes import offline

WIDTHS = (32, 64, 128, 256, 320, 320)
FAST_INTENSITIES = {"percentile_00_5": -1004, "percentile_99_5": 1588, "mean": -50.39, "std": 503.39}
INTENSITIES = {"percentile_00_5": -1024, "percentile_99_5": 276, "mean": -370.0, "std": 436.6}
TOTALSEGMENTATOR = (sys.executable, "-m", "totalsegmentator.bin.TotalSegmentator")
NNUNET = (
    sys.executable,
    "-c",
    "from nnunetv2.inference.predict_from_raw_data import predict_entry_point_modelfolder as main; main()",
)
# Random weights leave near-ties everywhere, which bf16 breaks either way. The tests check agreement on trained ones.
LEAST_AGREEMENT = 0.9
HOURS = 3600


@pytest.fixture(scope="module")
def slices(pytestconfig):
    return pytestconfig.getoption("slices")


@pytest.fixture(scope="module")
def device(pytestconfig):
    return pytestconfig.getoption("device")


@pytest.fixture(scope="module")
def trunk_file(source_ct, slices, tmp_path_factory):
    oracles.need_oracles()
    scan = scans.trunk(source_ct)
    scan = Scan(scan.voxels[:slices], scan.affine)
    write_volume(scan, scan.voxels[None], path := tmp_path_factory.mktemp("trunk") / "trunk_0000.nii.gz")
    yield path
    path.unlink()


def stand_in(scratch, *, patch, stages, mm, classes, intensities, seed=0):
    """Plans, dataset.json and an untrained checkpoint."""
    plans = oracles.plans_for(patch, features=WIDTHS[:stages], spacing=mm)
    plans |= {"foreground_intensity_properties_per_channel": {"0": intensities}}
    data_set = oracles.data_set_for({"background": 0} | {f"class {n}": n for n in range(1, classes)})
    return plans, data_set, oracles.train(scratch, plans, data_set, seed=seed, steps=0)


def race(timed, job, *, device, model, scan, peer, command, their_mask, rounds, **environment):
    """Our cache of compiled graphs is warm, as on any run but a model's first."""
    mask, gpu = model.with_name("ours.nii.gz"), torch.cuda.get_device_name() if device == "cuda" else None
    time = partial(time_process, timed, f"{job}, on a GPU" if gpu else job, gpu=gpu, timeout=4 * HOURS)
    if not peer:
        ours = (*SLABSEG, "segment", scan, "--model", model, "--device", device, "-o", mask)
        time("slabseg", ours, rounds=rounds, warm_up=int(rounds > 1))
        assert oracles.read_mask(mask).any()
        return
    time(peer, (*offline(), *command), rounds=1, warm_up=0, **environment)
    assert mask.exists(), "the peer's row needs ours, which runs before it"
    assert oracles.agreement(oracles.read_mask(mask), oracles.read_mask(their_mask)) >= LEAST_AGREEMENT


@pytest.fixture(scope="module", params=["total --fast", "total"])
def task(request, device, tmp_path_factory):
    """The command, TotalSegmentator's home with its weights, and their import."""
    oracles.need_oracles()
    home, fast = tmp_path_factory.mktemp("totalsegmentator"), request.param != "total"
    if not fast and device == "cpu" and not request.config.getoption("full"):
        pytest.skip("TotalSegmentator takes about half an hour on this row; ask for it with --full")
    weights, parts = oracles.totalsegmentator_home(home), TASKS["total"].parts
    for number, names in ({TASKS["total"].fast: list(chain(*parts.values()))} if fast else parts).items():
        plans, data_set, checkpoint = stand_in(
            home,
            patch=(112, 112, 128) if fast else (128, 128, 128),
            stages=5 if fast else 6,
            mm=(3.0 if fast else 1.5,) * 3,
            classes=len(names) + 1,
            intensities=FAST_INTENSITIES if fast else INTENSITIES,
            seed=number,
        )
        plans = oracles.in_first_format(plans) | {"image_reader_writer": "NibabelIOWithReorient"}
        oracles.totalsegmentator_folder(weights, "total", fast, number, plans, data_set, checkpoint)
    return request.param, home, oracles.imported(weights, home / "model.slabseg", "--task", *request.param.split())


@pytest.mark.parametrize("peer", [None, "TotalSegmentator"], ids=["ours", "peer"])
def test_totalsegmentator(timed, trunk_file, slices, device, task, peer):
    name, home, model = task
    mask, where = home / "theirs.nii.gz", "gpu" if device == "cuda" else device
    race(
        timed,
        f"{name}, 512x512x{slices} trunk, whole process",
        device=device,
        model=model,
        scan=trunk_file,
        peer=peer,
        command=(*TOTALSEGMENTATOR, "-i", trunk_file, "-o", mask, "--ml", "-d", where, "--task", *name.split()),
        their_mask=mask,
        rounds=1 if name == "total" else 2,
        TOTALSEG_HOME_DIR=home,
    )


@pytest.fixture(scope="module")
def fullres(tmp_path_factory):
    """One fold of the plans that nnU-Net makes for abdominal CTs at 2x1.5x1.5 mm, with 13 organs."""
    oracles.need_oracles()
    root = tmp_path_factory.mktemp("nnunet")
    plans, data_set, checkpoint = stand_in(
        root, patch=(128, 128, 128), stages=6, mm=(2.0, 1.5, 1.5), classes=14, intensities=INTENSITIES
    )
    folder = oracles.write_results(root / "results", plans, data_set, [checkpoint])
    return folder, oracles.imported(folder, root / "model.slabseg", "--no-mirroring")


@pytest.mark.parametrize("peer", [None, "nnUNetv2_predict"], ids=["ours", "peer"])
def test_a_stock_3d_fullres_model(timed, trunk_file, slices, device, fullres, peer):
    folder, model = fullres
    output = model.with_name("theirs")
    options = ("-m", folder, "-f", 0, "-device", device, "--disable_tta", "-npp", 1, "-nps", 1)
    race(
        timed,
        f"3d_fullres, one fold, no mirroring, 512x512x{slices} trunk, whole process",
        device=device,
        model=model,
        scan=trunk_file,
        peer=peer,
        command=(*NNUNET, "-i", trunk_file.parent, "-o", output, *options),
        their_mask=output / "trunk.nii.gz",
        rounds=1,
    )


@pytest.mark.parametrize("backend", ["numba", "openvino", "onnxruntime", "torch"])
def test_one_patch_on_each_cpu_backend(timed, fullres, device, backend):
    if device != "cpu":
        pytest.skip("the GPU was asked for")
    network = Model.load(fullres[1]).networks[0]
    with closing(open_backend(network, backend, "cpu")) as opened:
        probe, expected = network.reference()
        run = partial(opened.lanes[0].sample, probe)
        found, row = timed(
            "3d_fullres, one patch of 128x128x128", f"{backend}, {opened.precision}", run, rounds=3, warm_up=1
        )
    row["error"] = f"{relative_error(found, expected):.0e}"
