"""Patches from other scans, new contrasts, painted conditions, and labels that a model makes."""

import copy
import shutil
from dataclasses import fields, replace

import numpy as np
import pytest
import torch

from export.checkpoint import Checkpoint
from export.labelled.dataset import Dataset
from runtime import Scan, read_scan
from runtime.model.spec import Normalisation
from tests.labelled import describe, make_data, options, save
from tests.models import DENSE, model_bytes
from train import conditions, fit, label
from train.augment import Augmentation, change_appearance
from train.contrasts import Synthesis
from train.patches import Patches
from train.recipe import Recipe, read_settings
from train.sources import Sources, prepare_pools

SMALL = {"spacing": [1, 1, 2], "depth": 8, "keep": 8, "patch": [16, 16], "augmentation": {}}
PLAIN = Recipe.from_settings(read_settings("brain") | SMALL | {"no_organ_share": 0, "phantom_share": 0})


@pytest.fixture
def data(tmp_path):
    return make_data(tmp_path / "data")


@pytest.fixture
def extra(data, tmp_path):
    folder = tmp_path / "extra"
    for kind in ("images", "labels"):
        shutil.copytree(data / f"{kind}Ts", folder / f"{kind}Tr")
    shutil.copy(data / "dataset.json", folder)
    return folder


def patches_of(data, recipe, folder, sources=None):
    dataset = Dataset.open(data)
    return Patches(prepare_pools(dataset, dataset.cases(), sources or Sources(), recipe, folder), recipe)


def test_each_source_and_scale_gets_its_share(data, extra, tmp_path):
    recipe = replace(PLAIN, synthesis=None, extra_share=0.2, no_organ_share=0.3, half_scale_share=0.25)
    sources = Sources.open(Dataset.open(data), extra=extra, no_organ=data / "imagesTs")
    patches = patches_of(data, recipe, tmp_path, sources)
    empty = np.array([not case.seeds for case in patches.cases])
    coarse = np.array([case.mm[1] == 2 for case in patches.cases])
    assert [patches.chances[chosen].sum() for chosen in (empty, coarse)] == pytest.approx([0.3, 0.25])
    assert patches.chances[4:6].sum() == pytest.approx(0.2 * 0.75)


def test_extra_cases_are_never_validated_on_and_a_resumed_run_needs_them_again(data, extra, tmp_path, capsys):
    arguments = options(data, tmp_path / "run", "--steps", 1)
    assert fit.main([*arguments, "--extra", str(extra), "--no-organ", str(data / "imagesTs")]) == 0
    run = Checkpoint.load(tmp_path / "run/last.npz").run
    assert (run["cases"]["validation"], run["cases"]["extra"]) == (["case2"], ["case4", "case5"])
    assert run["recipe"]["extra_share"] > 0 and run["recipe"]["no_organ_share"] > 0
    assert fit.main([*arguments, "--resume"]) == 1 and "--extra" in capsys.readouterr().err


def test_extra_cases_must_be_new_and_have_the_same_labels(data, extra, tmp_path, capsys):
    assert fit.main(options(data, tmp_path / "run", "--extra", data)) == 1
    assert "both folders hold a case case0" in capsys.readouterr().err
    describe(extra, labels={"=top": 1, "body": 4})
    assert fit.main(options(data, tmp_path / "run", "--extra", extra)) == 1
    assert "channels and labels" in capsys.readouterr().err


def test_synthesis_changes_which_tissue_is_brightest_and_never_the_label(data, tmp_path):
    for case in Dataset.open(data).cases():
        regions = read_scan(case.label).voxels.copy()
        regions[(regions == 1) & (np.arange(17) < 9)] = 2
        save(regions, data / "regionsTr" / case.label.name)
    synthetic = patches_of(data, replace(PLAIN, synthesis=Synthesis(1, fluid=(2,), white=(4,))), tmp_path)
    real = copy.copy(synthetic)
    real.recipe = replace(PLAIN, synthesis=None)
    top_is_brighter = []
    for index in range(40):
        (image, shares, _), (_, real_shares, _) = synthetic[index], real[index]
        assert torch.equal(shares, real_shares) and 0 <= image.min() <= image.max() <= 1
        body, top = (image[0][share > 0.99] for share in shares)
        top_is_brighter += [bool(top.median() > body.median())] if len(top) and len(body) else []
    assert set(top_is_brighter) == {False, True}


def test_a_phantom_has_no_label(data, tmp_path):
    patches = patches_of(data, replace(PLAIN, synthesis=None, phantom_share=0.999), tmp_path)
    images, shares, _ = zip(*(patches[index] for index in range(20)), strict=True)
    assert not torch.stack(shares).any() and torch.stack(images).mean() > 0.1


@pytest.mark.parametrize("name", [field.name for field in fields(Augmentation)][5:])
def test_each_augmentation_changes_some_patches_and_keeps_them_in_range(data, tmp_path, name):
    plain = replace(PLAIN, synthesis=None, foreground_share=0.3, normalisation=Normalisation("window", -50, 150))
    if name == "skulls":  # It is only for patches without the organ.
        blank = torch.zeros(3, 64, 64)
        assert change_appearance(blank, blank, Augmentation(skulls=1), np.random.default_rng(0)).max() == 1
        return
    changed = patches_of(data, replace(plain, patch=(32, 32), augmentation=Augmentation(**{name: 0.9})), tmp_path)
    unchanged = patches_of(data, replace(plain, patch=(32, 32)), tmp_path)
    images = torch.stack([changed[index][0] for index in range(12)])
    assert 0 <= images.min() <= images.max() <= 1
    assert not torch.equal(images, torch.stack([unchanged[index][0] for index in range(12)]))


@pytest.mark.parametrize("seed", range(5))
def test_a_fatty_liver_is_darker_than_muscle_and_a_tumour_stays_inside(seed):
    random, organ = np.random.default_rng(seed), torch.zeros(3, 32, 32)
    organ[:, 8:24, 8:24] = 1
    image = 0.45 + 0.3 * organ
    fatty, diseased = conditions.fatty(image, organ, random), conditions.tumour(image, organ, random)
    assert fatty[organ > 0].mean() < 0.5 and not torch.equal(diseased, image)
    assert torch.equal(fatty[organ == 0], image[organ == 0]) and torch.equal(diseased[organ == 0], image[organ == 0])


def test_a_models_labels_make_a_folder_that_says_so_and_is_not_overwritten(data, tmp_path, capsys):
    (tmp_path / "tiny.slabseg").write_bytes(model_bytes(DENSE, 4))
    arguments = [str(data / "imagesTs"), "--model", str(tmp_path / "tiny.slabseg"), "--out", str(tmp_path / "made")]
    assert label.main([*arguments, "--gap-mm", "12", "--fill-holes"]) == 0
    made = Dataset.open(tmp_path / "made")
    assert [made.read(case)[1].shape for case in made.cases()] == [(16, 18, 17), (17, 18, 17)]
    assert "Model-labelled" in (tmp_path / "made/dataset.json").read_text()
    assert label.main(arguments) == 1 and "not empty" in capsys.readouterr().err


def test_cleaning_keeps_a_column_of_pieces_drops_a_far_one_and_fills_holes():
    column = np.zeros((30, 30, 5), np.uint8)
    column[[2, 3, 8, 9, 14, 15], 2:7] = 1
    mask = column.copy()
    mask[8:12, 25:] = 1
    mask[2, 4, 2] = 0
    label._keep_main_group(mask, Scan(mask, np.diag([2.0, 2, 2, 1])), gap_mm=12)
    label._fill_holes(mask)
    np.testing.assert_array_equal(mask, column)
