import csv
import json
import math
import re
import shutil
import sys
from dataclasses import replace

import nibabel
import numpy as np
import pytest
import torch

from export.checkpoint import Checkpoint
from export.labelled.dataset import Dataset
from runtime import Segmenter, read_scan
from runtime.model.file import Model
from runtime.pipeline.view import ModelView
from tests.labelled import QUICK, make_data, options, save
from tests.processes import run
from train import evaluate, fit, loop
from train.augment import Augmentation
from train.fingerprint import Fingerprint, Machine, derive_settings
from train.losses import cross_entropy, weighted_dice
from train.patches import Patches
from train.prepared import Pool, prepare
from train.recipe import FOLDER, Recipe, read_settings


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    data = make_data(tmp_path_factory.mktemp("trained") / "data")
    # At width 4, whether so short a run learns both classes depends on the seed.
    recipe = QUICK.replace("width = 4", "width = 8").replace("every = 4", "every = 100").replace("16", "32")
    (data / "quick.toml").write_text(recipe + "learning_rate = 0.01\naugmentation = {}")
    assert fit.main(options(data, data.parent / "run", "--steps", 300)) == 0
    return data, data.parent / "run"


def mean_dice_in(folder):
    return np.mean(
        [label["dice"]["mean"] for label in json.loads((folder / "scores.json").read_text())["summary"].values()]
    )


def test_a_run_ends_with_a_model_that_learnt_both_classes(trained, tmp_path, capsys):
    data, out = trained
    assert {path.name for path in out.iterdir()} == {
        "best.npz",
        "last.npz",
        "model.slabseg",
        "curves.png",
        "recipe.json",
    }
    model = Model.load(out / "model.slabseg")
    assert not re.search(r"case\d", model.card)
    assert model.spec.limits and model.spec.limits == Checkpoint.load(out / "last.npz").spec.limits
    assert evaluate.main(["--model", str(out / "model.slabseg"), "--data", str(data), "--out", str(tmp_path)]) == 0
    assert mean_dice_in(tmp_path) > 0.9 and (tmp_path / "worst-2.png").exists()
    rows = list(csv.reader((tmp_path / "scores.csv").read_text("utf-8-sig").splitlines()))
    assert [row[:2] for row in rows[1:3]] == [["case4", "body"], ["case4", "'=top"]]

    masks = ["--masks", str(data / "labelsTs"), "--data", str(data), "--against", str(tmp_path)]
    assert evaluate.main([*masks, "--out", str(tmp_path / "masks")]) == 0
    assert mean_dice_in(tmp_path / "masks") == 1 and "Wilcoxon p" in capsys.readouterr().out


def test_fine_tuning_starts_from_the_models_weights(trained, tmp_path):
    data, out = trained
    assert fit.main(options(data, tmp_path, "--steps", 1, "--init", out / "model.slabseg")) == 0
    assert Checkpoint.load(tmp_path / "last.npz").run["history"][-1]["dice"] > 0.9


def test_two_ranks_train_as_one_with_twice_the_batch(data, tmp_path):
    plain = QUICK + 'batch_norm = false\noptimiser = "adam"\ndecay = 0\nloss = "cross_entropy"\n'
    (data / "quick.toml").write_text(plain)
    launch = (sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1")
    done = run(*launch, "-m", "train.fit", *options(data, tmp_path / "two", "--steps", 4), GLOO_SOCKET_IFNAME="lo")
    assert done.returncode == 0, done.stderr
    assert fit.main(options(data, tmp_path / "half", "--steps", 4)) == 0
    (data / "quick.toml").write_text(plain.replace("batch = 2", "batch = 4"))
    assert fit.main(options(data, tmp_path / "one", "--steps", 4)) == 0
    two, one, half = (
        torch.nn.utils.parameters_to_vector(Checkpoint.load(tmp_path / name / "last.npz").network().parameters())
        for name in ("two", "one", "half")
    )
    assert (two - one).norm() < 0.6 * (half - one).norm()


def test_folds_hold_out_each_patient_once(data, tmp_path):
    description = json.loads((data / "dataset.json").read_text()) | {"patients": {"case0": "p", "case3": "p"}}
    (data / "dataset.json").write_text(json.dumps(description))
    assert fit.main(options(data, tmp_path / "run", "--steps", 1, "--folds", 3, "--arch", "res_unet2d")) == 0
    held_out = [Checkpoint.load(tmp_path / f"run/fold-{n}/last.npz").run["cases"]["validation"] for n in range(3)]
    assert sorted(held_out) == [["case0", "case3"], ["case1"], ["case2"]]
    assert len(json.loads((tmp_path / "run/scores.json").read_text())["cases"]) == 8


def test_a_time_budget_ends_the_run(data, tmp_path):
    assert fit.main(["--data", str(data), "--out", str(tmp_path / "run"), "--minutes", "0.001", "--width", "2"]) == 0
    assert Checkpoint.load(tmp_path / "run/last.npz").run["step"] < 10


def test_patience_ends_the_run(data, tmp_path, monkeypatch):
    scores = iter([0.1, 0.5, 0.4, 0.3, 0.9])
    monkeypatch.setattr(loop.Trainer, "_validate", lambda _: next(scores))
    (data / "quick.toml").write_text(QUICK + "patience = 2")
    assert fit.main(options(data, tmp_path / "run")) == 0
    assert [Checkpoint.load(tmp_path / "run" / name).run["step"] for name in ("best.npz", "last.npz")] == [8, 16]


def test_denoising_comes_first_with_30_percent_noise(data, tmp_path, monkeypatch):
    inputs, targets, reconstruction = [], [], loop.reconstruction
    monkeypatch.setattr(loop, "reconstruction", lambda *a: targets.append(a[1]) or reconstruction(*a))
    train_on = loop.Trainer._train_on

    def watched(trainer, network, *batch):
        with network.register_forward_pre_hook(lambda _, arguments: inputs.append(arguments[0])):
            return train_on(trainer, network, *batch)

    monkeypatch.setattr(loop.Trainer, "_train_on", watched)
    (data / "quick.toml").write_text(QUICK + "denoising_share = 0.5")
    assert fit.main(options(data, tmp_path / "run", "--steps", 4)) == 0
    assert [(x - y).std().item() for x, y in zip(inputs, targets, strict=False)] == pytest.approx([0.3, 0.3], abs=0.02)
    assert inputs[2].min() >= 0


def test_a_non_finite_gradient_stops_the_run(data, tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(loop.LOSSES, "dice_and_cross_entropy", lambda logits, *_: logits.sum() * math.nan)
    assert fit.main(options(data, tmp_path / "run")) == 1
    assert "not finite" in capsys.readouterr().err and not (tmp_path / "run/last.npz").exists()


@pytest.mark.parametrize("name", sorted(path.stem for path in FOLDER.glob("*.toml")))
def test_each_packaged_recipe_trains_and_exports(name, data, tmp_path, monkeypatch):
    smaller = {"width": 1, "patch": [16, 16], "steps": 3}
    monkeypatch.setattr(fit, "read_settings", lambda _: read_settings(name) | smaller)
    assert fit.main(options(data, tmp_path / "run")) == 0
    segmenter, full_size = Segmenter(tmp_path / "run/model.slabseg"), Recipe.from_settings(read_settings(name))
    assert replace(segmenter.model.spec, limits=None) == full_size.spec(("body", "=top"), "MR")
    assert segmenter.segment(data / "imagesTs/case4_0000.nii.gz", accept_implausible=True).mask.shape == (16, 18, 17)


def label_of(data):
    return read_scan(data / "labelsTr/case1.nii.gz").voxels


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda data: (data / "labelsTr/case1.nii.gz").unlink(), "case1_0000.nii.gz has no counterpart"),
        (lambda data: (data / "imagesTr/case1_0000.nii.gz").unlink(), "case1.nii.gz has no counterpart"),
        (
            lambda data: save(label_of(data)[1:], data / "labelsTr/case1.nii.gz"),
            "case1.nii.gz is not on its image's grid",
        ),
        (
            lambda data: save(label_of(data), data / "labelsTr/case1.nii.gz", np.diag([-1, 1, 2, 1])),
            "not on its image's",
        ),
        (lambda data: save(label_of(data) * 7, data / "labelsTr/case1.nii.gz"), "case1.nii.gz holds the value 7"),
        (lambda data: (data / "dataset.json").write_text("{"), "not valid JSON"),
        (lambda data: (data / "quick.toml").write_text("widht = 3"), "widht: no such setting"),
        (lambda data: (data / "quick.toml").write_text("patch = [20, 20]"), "multiples of 16"),
        (lambda data: (data / "quick.toml").write_text("arch = 3"), "arch"),
    ],
)
def test_a_fault_is_named_before_training_starts(data, tmp_path, capsys, spoil, cause):
    spoil(data)
    assert fit.main(options(data, tmp_path / "run")) == 1
    assert cause in capsys.readouterr().err and not (tmp_path / "run").exists()


def test_a_decathlon_folder_reads_like_an_nnunet_one(data, tmp_path):
    other = shutil.copytree(data, tmp_path / "decathlon")
    description = {"modality": {"0": "MRI"}, "labels": {"0": "background", "1": "body", "4": "=top"}}
    (other / "dataset.json").write_text(json.dumps(description), "utf-8-sig")
    for image in list((other / "imagesTr").iterdir()):
        image.rename(image.with_name(image.name.replace("_0000", ""))).with_name(f"._{image.name}").write_text("junk")
    nibabel.save(
        nibabel.load(data / "labelsTr/case1.nii.gz").as_reoriented([[2, -1], [0, 1], [1, -1]]),
        other / "labelsTr/case1.nii.gz",
    )
    ours, theirs = Dataset.open(data), Dataset.open(other)
    assert ours.labels == theirs.labels
    for a, b in zip(ours.cases(), theirs.cases(), strict=True):
        np.testing.assert_array_equal(ours.read(a)[1], theirs.read(b)[1])


def test_settings_follow_the_data_and_the_machine(data):
    chest = Fingerprint(np.array([5, 0.7, 0.7]), np.array([400.0, 360, 360]), [(0, 200)])
    dataset = replace(Dataset.open(data), modality="CT")
    small, large = (
        Recipe.from_settings(derive_settings(dataset, chest, m, {}))
        for m in (Machine(8e6, 2e5, 4e5, 8), Machine(6e7, 2e6, 4e6, 16))
    )
    assert large.spacing == (0.7, 0.7, 5) and small.spacing[2] == 5 and 1.1 < small.spacing[0] < 1.25
    assert small.depth * np.prod(small.patch) <= 2e5 < large.depth * np.prod(large.patch)
    assert (small.normalisation.low, small.normalisation.high) == (-50, 250)


def test_patches_keep_image_and_label_together_and_are_the_runtimes_values(data, tmp_path):
    dataset = Dataset.open(data)
    moves = Augmentation(rotation_degrees=40, tilt_degrees=40, zoom=0.3, elastic_mm=2, mirror=True)
    recipe = replace(
        Recipe.from_settings(read_settings("brain")),
        depth=8,
        keep=8,
        patch=(16, 16),
        spacing=(1, 1, 1),
        augmentation=moves,
        phantom_share=0,
    )
    spec, case = recipe.spec(("body", "top"), "MR"), dataset.cases()[0]
    prepared, view = prepare(*dataset.read(case), spec, tmp_path / "case.npy"), ModelView(read_scan(case.image), spec)
    np.testing.assert_allclose(np.load(prepared.path)[0], view.whole(), atol=1e-3)
    for index in range(20):
        image, (body, top), _ = Patches([Pool([prepared], 1)], recipe)[index]
        expected = (9 + 50 * body + 100 * top - view.window[0]) / np.ptp(view.window)
        assert (image[0] - expected).abs().max() < 0.1


def test_the_papers_losses():
    logits, truth = torch.randn(2, 1, 3, 4, 5), (torch.rand(2, 1, 3, 4, 5) < 0.3).float()
    expected = torch.nn.functional.binary_cross_entropy_with_logits(logits, truth)
    torch.testing.assert_close(cross_entropy(logits, truth, torch.ones_like(truth)), expected)
    dice = 2 * (logits.sigmoid() * truth).sum() / (logits.sigmoid() + truth).sum()
    torch.testing.assert_close(weighted_dice(logits, truth, torch.ones_like(truth)), -dice / truth.mean())
