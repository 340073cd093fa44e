"""Imported tasks give TotalSegmentator's own masks. Its weights are not at hand, so small ones stand in."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from export.importers.program import main as run_import
from export.importers.totalsegmentator import TASKS
from runtime import Segmenter
from runtime.model.file import Model
from tests import oracles
from tests.oracles import data_set_for, imported, plans_for, save, trunk

COMMANDS = [("total", True), ("total", False), ("total_mr", True), ("total_mr", False)]
# For each part, the classes that it gives to the liver, the lesion and the spleen. Later parts overlap earlier ones.
FOUND = {
    291: (5, 4, 1), 292: (None, 26, None), 293: (None, None, 2), 294: (None, 9, None), 295: (None, None, 26),
    297: (5, 117, 60), 850: (5, 4, 29), 851: (None, 21, None), 852: (5, 50, 1),
}  # fmt: skip
SHAPE = (22, 52, 54)


def with_head(checkpoint, classes, places):
    """The trained network, with its three organs moved to these classes of a larger head."""
    weights = dict(checkpoint["network_weights"])
    for name in [name for name in weights if ".seg_layers." in name]:
        trained = weights[name]
        weights[name] = torch.full((classes, *trained.shape[1:]), -20.0 * name.endswith("bias"))
        for source, target in enumerate((0, *places)):
            if target is not None:
                weights[name][target] = trained[source]
    return checkpoint | {"network_weights": weights}


@pytest.fixture(scope="module")
def stand_ins(tmp_path_factory):
    """The weights folder; and for each command a scan, and TotalSegmentator's mask of it."""
    oracles.need_oracles()
    home = tmp_path_factory.mktemp("totalsegmentator")
    weights, checkpoint = oracles.totalsegmentator_home(home), oracles.train(home, plans_for(), data_set_for())
    jobs = {}
    for task, fast in COMMANDS:
        mm, parts, is_mr = 3.0 if fast else 1.5, TASKS[task].parts, task == "total_mr"
        counts = {TASKS[task].fast: sum(map(len, parts.values()))} if fast else {n: len(p) for n, p in parts.items()}
        plans = plans_for(schemes=["ZScore" if is_mr else "CT"], spacing=[mm] * 3)
        plans = oracles.in_first_format(plans) | {"image_reader_writer": "NibabelIOWithReorient"}
        if is_mr:
            plans |= {"transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
        for number, count in counts.items():
            data_set = data_set_for({"background": 0} | {f"class {n}": n for n in range(1, count + 1)})
            part = with_head(checkpoint, count + 1, FOUND[number])
            oracles.totalsegmentator_folder(weights, task, fast, number, plans, data_set, part)
        voxels = (trunk(SHAPE, outside=-600)[0] + 600) if is_mr else trunk(SHAPE)[0]
        spacing, name = np.multiply((1.31, 0.77, 0.79), mm), f"{task}-{fast}"
        scan = save(home / f"{name}.nii.gz", voxels, spacing, "LPS" if fast else "PIR")
        jobs[task, fast] = {"input": scan, "output": home / f"{name}-mask.nii.gz", "task": task, "fast": fast}
    long = save(home / "long.nii.gz", trunk((210, 24, 24))[0], (1.5, 1.5, 1.5))
    jobs["thirds"] = {"input": long, "output": home / "thirds.nii.gz", "fast": False, "force_split": True}
    oracles.run_totalsegmentator(home, list(jobs.values()))
    return weights, {key: (job["input"], oracles.read_mask(job["output"])) for key, job in jobs.items()}


@pytest.fixture(scope="module")
def total(stand_ins, tmp_path_factory):
    return imported(stand_ins[0], tmp_path_factory.mktemp("total") / "total.slabseg", "--task", "total")


@pytest.mark.parametrize(("task", "fast"), COMMANDS)
def test_the_mask_is_totalsegmentators(stand_ins, total, tmp_path, task, fast):
    from totalsegmentator.map_to_binary import class_map

    weights, (scan, theirs) = stand_ins[0], stand_ins[1][task, fast]
    is_total = (task, fast) == ("total", False)
    model = total if is_total else imported(weights, tmp_path / "m.slabseg", "--task", task, *["--fast"] * fast)
    assert len(np.unique(theirs)) > 3 and (theirs > 0).mean() > 0.02
    for precision, least in (("fp32", 0.999), ("auto", 0.995)):
        with Segmenter(model, precision=precision) as segmenter:
            result = segmenter.segment(scan)
        print(f"agreement in {precision}: {oracles.agreement(result.mask, theirs):.5f}")
        assert oracles.agreement(result.mask, theirs) >= least
        assert {organ.value: organ.name for organ in result.organs} == class_map[task]


def test_a_long_scan_is_cut_in_the_same_thirds(stand_ins, total):
    (scan, theirs), model = stand_ins[1]["thirds"], Model.load(total)
    eager = replace(model, spec=replace(model.spec, patches=replace(model.spec.patches, thirds_above=1)))
    cut, whole = (Segmenter(each, precision="fp32").segment(scan).mask for each in (eager, model))
    assert oracles.agreement(whole, theirs) < 0.999 <= oracles.agreement(cut, theirs)


def test_labels_run_only_the_parts_that_hold_them(stand_ins, total):
    scan, theirs = stand_ins[1]["total", False]
    every, few = [], []
    with Segmenter(total, precision="fp32") as segmenter:
        result = segmenter.segment(scan, labels=["costal_cartilages", "sternum"], progress=few.append)
        segmenter.segment(scan, progress=every.append)
    assert len(every) == 5 * len(few) and few[-1] == every[-1] == 1
    assert [organ.name for organ in result.organs] == ["sternum", "costal_cartilages"]
    assert oracles.agreement(result.mask, np.where(theirs == 117, theirs, 0)) >= 0.999


def test_missing_weights_are_named_and_not_fetched(tmp_path, capsys):
    assert run_import([str(tmp_path), "--task", "total", "--fast", "-o", str(tmp_path / "m.slabseg")]) == 4
    assert "needs the weights Dataset297_" in capsys.readouterr().err
