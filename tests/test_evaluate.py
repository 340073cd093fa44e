"""Evaluation scores what users get, and counts what they would not."""

import io
import json
import sys
from dataclasses import replace

import numpy as np
import pytest

from export.convert import from_model, to_model_file
from export.labelled.metrics import volume_error_percent
from runtime import Segmenter, read_scan
from runtime.model.limits import LabelLimits, Limits
from tests.labelled import describe, make_ct_data, make_data, save
from tests.models import DENSE, tiny_model
from train import evaluate
from train.scores import Score, summarise


@pytest.fixture
def data(tmp_path):
    return make_ct_data(tmp_path / "data")


def scored(data, tmp_path, *more, **changes):
    """By a CT model that marks everything."""
    model = tiny_model(DENSE, 4)
    spec = replace(model.spec, modality="CT", threshold=1e-9, **changes)
    (tmp_path / "all.slabseg").write_bytes(to_model_file(*from_model(model), spec, "")[0])
    assert (
        evaluate.main(["--model", str(tmp_path / "all.slabseg"), "--data", str(data), "--out", str(tmp_path), *more])
        == 0
    )
    return json.loads((tmp_path / "scores.json").read_text())


def test_the_mask_that_is_scored_is_the_default_paths(data, tmp_path, monkeypatch):
    segment = Segmenter.segment

    def only_right_by_default(segmenter, scan, **options):
        result = segment(segmenter, scan, **options)
        is_default = options == {"accept_implausible": True}
        return replace(result, mask=((scan.voxels > -30) & is_default).astype(np.uint8))

    monkeypatch.setattr(Segmenter, "segment", only_right_by_default)
    scores = scored(data, tmp_path)
    assert [(case["dice"], case["volume_error_percent"]) for case in scores["cases"]] == [(1, 0), (1, 0)]
    assert scores["refused"] == {} and all(case["roc_area"] < 1 for case in scores["cases"])


def test_implausible_masks_and_unsuitable_scans_are_counted(data, tmp_path, capsys):
    path = data / "imagesTs/case5_0000.nii.gz"
    save(read_scan(path).voxels + 1024, path)
    limits = Limits(shell_mm=1000, removed_share=1, labels=(LabelLimits(max_ml=0.001),))
    scores = scored(data, tmp_path, "--no-probabilities", limits=limits)
    too_large, offset = scores["cases"]
    assert list(scores["refused"]) == ["case4", "case5"] and "2 of 2 case(s) refused" in capsys.readouterr().out
    assert too_large["volume_error_percent"] > 100 and " ml" in too_large["refused"]
    assert offset["volume_error_percent"] == -100 and "Hounsfield" in offset["refused"]


def test_the_volume_error_has_a_sign_and_its_worst_is_furthest_from_zero():
    truth, empty = np.arange(10) < 4, np.zeros(10, bool)
    assert [volume_error_percent(np.arange(10) < count, truth) for count in (3, 4, 6)] == [-25, 0, 50]
    assert volume_error_percent(empty, empty) == 0 and np.isnan(volume_error_percent(truth, empty))
    rows = [Score(case, "liver", {"volume_error_percent": error}) for case, error in (("a", -2), ("b", 8), ("c", 0))]
    assert summarise(rows)["liver"]["volume_error_percent"]["worst_case"] == "b"


def test_scores_are_saved_when_the_console_cannot_show_a_label(tmp_path, monkeypatch):
    data = make_data(tmp_path / "data")
    describe(data, labels={"Körper": 1, "top": 4})
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(io.BytesIO(), "ascii"))
    assert evaluate.main(["--masks", str(data / "labelsTs"), "--data", str(data), "--out", str(tmp_path)]) == 0
    assert "Körper" in json.loads((tmp_path / "scores.json").read_text())["summary"]
