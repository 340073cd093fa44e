"""Each metric against an independent implementation."""

import math

import numpy as np
import pytest
import SimpleITK
import torch
from hypothesis import given
from hypothesis import strategies as st
from monai import metrics as monai
from scipy.ndimage import gaussian_filter
from scipy.spatial.distance import hamming

from export.errors import TrainingError
from export.labelled.metrics import all_metrics
from train.scores import Score, compare, summarise

SPACING = (0.7, 1.1, 2.3)
AFFINE = np.diag([*SPACING, 1])


@pytest.mark.filterwarnings("ignore::FutureWarning")
@given(st.integers(0, 2**31))
def test_against_simpleitk_and_monai(seed):
    signal, noise = gaussian_filter(np.random.default_rng(seed).standard_normal((2, 9, 12, 15)), (0, 1.5, 1.5, 1.5))
    scores = (signal + noise).round(2)
    truth, predicted = signal > np.quantile(signal, 0.8), scores > np.quantile(scores, 0.7)
    images = [SimpleITK.GetImageFromArray(mask.astype(np.uint8)) for mask in (predicted, truth)]
    for image in images:
        image.SetSpacing(SPACING)
    overlap, hausdorff = SimpleITK.LabelOverlapMeasuresImageFilter(), SimpleITK.HausdorffDistanceImageFilter()
    overlap.Execute(*images)
    hausdorff.Execute(*images)
    tensors = [torch.from_numpy(mask)[None, None] for mask in (predicted, truth)]
    options = {"include_background": True, "spacing": SPACING[::-1]}
    expected = {
        "dice": overlap.GetDiceCoefficient(),
        "iou": overlap.GetJaccardCoefficient(),
        "voe": 1 - overlap.GetJaccardCoefficient(),
        "accuracy": 1 - hamming(predicted.ravel(), truth.ravel()),
        "roc_area": monai.compute_roc_auc(torch.from_numpy(scores.ravel()), torch.from_numpy(truth.ravel() * 1)),
        "average_hausdorff_mm": hausdorff.GetAverageHausdorffDistance(),
        "hd95_mm": monai.compute_hausdorff_distance(*tensors, percentile=95, **options),
        "surface_dice": monai.compute_surface_dice(*tensors, [2.0], **options),
    }
    found = all_metrics(predicted, truth, AFFINE, probability=scores)
    assert {name: found[name] for name in expected} == pytest.approx(
        {k: float(v) for k, v in expected.items()}, abs=1e-4
    )


def test_empty_masks():
    empty, cube = np.zeros((4, 4, 4), bool), np.pad(np.ones((2, 2, 2), bool), 1)
    both = all_metrics(empty, empty, AFFINE)
    assert [both[name] for name in ("dice", "iou", "voe", "accuracy", "hd95_mm", "surface_dice")] == [1, 1, 0, 1, 0, 1]
    assert math.isnan(both["roc_area"])
    for one in (all_metrics(empty, cube, AFFINE), all_metrics(cube, empty, AFFINE)):
        assert [one[name] for name in ("dice", "voe", "accuracy", "surface_dice")] == [0, 1, 56 / 64, 0]
        assert math.isnan(one["hd95_mm"]) and math.isnan(one["average_hausdorff_mm"])


def test_the_organs_slices_leave_out_errors_beyond_it():
    truth = np.zeros((4, 9, 4), bool)
    truth[1, 3:6, 1] = True
    predicted = truth.copy()
    predicted[1, 8, 1:4] = True
    found = all_metrics(predicted, truth, AFFINE, slice_axis=1)
    assert (found["dice"], found["dice_organ_slices"]) == (2 / 3, 1)


def test_the_summary_names_the_worst_case_and_counts_undefined_ones():
    rows = [("a", 0.9, 2), ("b", 0.7, 8), ("c", 0.8, math.nan)]
    summary = summarise([Score(case, "liver", {"dice": dice, "hd95_mm": mm}) for case, dice, mm in rows])["liver"]
    assert list(summary["dice"].values()) == [pytest.approx(0.8), pytest.approx(0.1), 0.7, "b", 0]
    assert list(summary["hd95_mm"].values()) == [5, pytest.approx(18**0.5), 8, "b", 1]


def test_wilcoxon_pairs_cases_by_name():
    scores = [Score(str(n), "liver", {"dice": 0.1 * n + 0.001 * (n + 1)}) for n in range(6)]
    others = {(str(n), "liver"): 0.1 * n for n in reversed(range(6))}
    # Six gains of one sign: 2 of the 64 equally likely sign patterns are as extreme.
    assert compare(scores, others)["liver"] == pytest.approx((0.0035, 2 / 64))
    assert compare(scores, {(s.case, s.label): s.metrics["dice"] for s in scores})["liver"] == (0, 1)
    with pytest.raises(TrainingError, match="different cases"):
        compare(scores[1:], others)
