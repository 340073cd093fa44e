"""The shipped models on real scans."""

import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

from benchmarks.scans import COLIN27
from export.labelled.dataset import Dataset
from export.labelled.metrics import dice
from runtime import ImplausibleError, Scan, Segmenter, read_scan
from runtime.backends import openvino
from runtime.backends.base import Backend, BlockingLane
from runtime.backends.torch.interpreter import Interpreter
from runtime.model.file import SHIPPED, Model
from runtime.pipeline.mirror import SWAPS
from runtime.pipeline.run import segment_scan
from runtime.sample import SAMPLE
from tests.phantoms import ORIENTATIONS, restore, restored_scan, slices_of
from tests.processes import ROOT, need
from train.recipe import Recipe, read_settings

segmenter = functools.cache(lambda name: Segmenter(name, device="cpu"))


def validation_cases(shared, name):
    dataset, recipe = Dataset.open(shared / "data" / name), Recipe.from_settings(read_settings(name))
    return map(dataset.read, dataset.split(recipe.validation_share, recipe.seed)[1])


@pytest.mark.parametrize("name", Model.shipped())
def test_it_is_small_and_matches_its_card_and_recipe(name):
    model = Model.load(name)
    assert (SHIPPED / f"{name}.slabseg").stat().st_size <= 10_000_000
    assert model.card == (ROOT / "docs" / "models" / f"{name}.md").read_text("utf-8")
    assert "not a medical device" in model.card
    from_recipe = Recipe.from_settings(read_settings(name)).spec(model.spec.labels, model.spec.modality)
    assert model.spec == replace(from_recipe, limits=model.spec.limits, shortcuts=model.spec.shortcuts)


@pytest.mark.parametrize(
    ("name", "mean", "worst"), [("brain", 0.985, 0.975), ("liver", 0.96, 0.94), ("spine", 0.92, 0.9)]
)
def test_dice_on_the_test_cases(shared, name, mean, worst):
    dataset = Dataset.open(shared / "data" / name)
    scores = [dice(segmenter(name).segment(scan).mask, truth) for scan, truth in map(dataset.read, dataset.cases("Ts"))]
    assert np.mean(scores) >= mean and min(scores) >= worst


def test_all_48_storage_orientations_of_a_head_give_the_same_anatomy():
    head = read_scan(SAMPLE)
    head = replace(head, voxels=head.voxels[30:68])  # One slab.
    expected = segmenter("brain").segment(head).mask
    assert 0.3 < expected.mean() < 0.7
    for order, flips in ORIENTATIONS:
        found = segmenter("brain").segment(restored_scan(head, order, flips)).mask
        np.testing.assert_array_equal(found, restore(expected, order, flips))


def test_a_1_mm_head_gives_the_mask_of_its_2_mm_copy():
    need(COLIN27.exists(), "Debian's mricron-data")
    fine = segmenter("brain").segment(COLIN27).mask[:180, :216, :180].reshape(90, 2, 108, 2, 90, 2).mean((1, 3, 5))
    assert dice(fine >= 0.5, segmenter("brain").segment(SAMPLE).mask > 0) > 0.99


@pytest.mark.parametrize("name", Model.shipped())
def test_fp16_keeps_the_mask_of_a_real_scan(shared, name):
    model, (scan, _) = Model.load(name), min(validation_cases(shared, name), key=lambda case: case[0].voxels.size)
    half = Interpreter(model.graph("fp16"), torch.device("cpu"))
    backend = Backend("torch", "cpu", "fp16", [BlockingLane(lambda slab: half(torch.from_numpy(slab)).numpy())])
    single = Segmenter(model, backend="onnxruntime", device="cpu").segment(scan).mask
    assert single.any() and dice(segment_scan(scan, model.spec, backend).mask, single) >= 0.999


@pytest.mark.parametrize("name", Model.shipped())
def test_low_precision_and_skipping_keep_every_validation_mask(shared, name):
    model, losses = Model.load(name), []
    plain = openvino.open_backend(model, None, None, full_precision=True)
    for scan, truth in validation_cases(shared, name):
        fast, exact = segmenter(name).segment(scan).mask, segment_scan(scan, model.spec, plain, skip_empty=False).mask
        assert dice(fast, exact) >= 0.995
        losses.append(dice(exact, truth) - dice(fast, truth))
    assert np.mean(losses) <= 0.001


@pytest.mark.parametrize("name", ["liver", "spine"])
def test_leaving_out_a_wide_border_of_air_keeps_a_real_mask(shared, name):
    scan, _ = min(validation_cases(shared, name), key=lambda case: case[0].voxels.size)
    border = round(60 / scan.spacing[0])
    scan = Scan(np.pad(scan.voxels, [(0, 0), (border, 0), (border, border)], constant_values=-1000), scan.affine)
    cropped, whole = (segmenter(name).segment(scan, skip_empty=skip).mask for skip in (True, False))
    assert whole.any() and dice(cropped, whole) >= 0.995


@pytest.mark.parametrize("case", ["totalseg_s0002", "totalseg_s0003"])
def test_a_neck_holds_no_liver(shared, case):
    (path,) = (shared / "data" / "spine").glob(f"images*/{case}*")
    result = segmenter("liver").segment(path)
    assert not result.mask.any() and result.warnings == ["no liver was found"]


def test_a_real_liver_streams_to_the_whole_scans_mask(shared):
    scan, _ = min(validation_cases(shared, "liver"), key=lambda case: case[0].voxels.size)
    stream = segmenter("liver").stream()
    for piece in slices_of(scan)[::-1]:
        stream.push(piece)
    # A stream cannot know where the air ends, so it runs on whole planes.
    assert dice(stream.finish().mask, segmenter("liver").segment(scan, skip_empty=False).mask) > 0.999


def test_heads_of_other_contrasts_get_a_whole_brain(shared):
    heads = shared / "data" / "others" / "heads"
    for path in sorted(set(heads.iterdir()) - {heads / "ct.nii.gz", heads / "proton_density.label.nii.gz"}):
        result = segmenter("brain").segment(path, accept_implausible=path.name == "flair.nii.gz")  # See the card.
        assert 1100 < result.volumes_ml["brain"] < 1750, path.name
    label = read_scan(heads / "proton_density.label.nii.gz").voxels > 0
    assert dice(segmenter("brain").segment(heads / "proton_density.nii.gz").mask > 0, label) > 0.96


def test_phantoms_and_abdomens_get_no_brain(shared):
    paths = [*(shared / "data" / "others" / "no_organ").iterdir(), *(shared / "faults").glob("brain_given_*")]
    for result in (segmenter("brain").segment(path, accept_implausible=True) for path in paths):
        assert result.reasons or not result.mask.any()
    assert len(paths) > 4


@pytest.mark.parametrize("swap", SWAPS)
def test_a_liver_whose_header_swaps_left_and_right_is_refused(shared, swap):
    scan = read_scan(shared / "data" / "liver" / "imagesTr" / "lits_003.nii.gz")
    with pytest.raises(ImplausibleError, match="left and right swapped"):
        segmenter("liver").segment(Scan(scan.voxels, swap @ scan.affine))


@pytest.mark.parametrize("slices", [(3, 4), (0, 10), (76, 90)])
def test_a_range_that_holds_only_an_end_of_the_brain_is_not_refused(slices):
    assert segmenter("brain").segment(SAMPLE, slices=slices).mask.any()
