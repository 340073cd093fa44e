import json
from dataclasses import replace

import numpy as np
import pytest

from runtime import Caveat, Scan
from tests.many_labels import labelled_result
from tests.phantoms import phantom, threshold_result


def test_the_report_holds_what_was_measured(tmp_path):
    voxels = np.zeros((10, 12, 14), np.float32)
    voxels[0:2, 3:6, 4:9] = np.reshape([80, 100], (2, 1, 1))
    result = threshold_result(Scan(voxels, np.diag([1, 2, 5, 1]), "MR"), {"model_sha256": "ab" * 32})
    result.save_report(tmp_path / "report.json")

    report = json.loads((tmp_path / "report.json").read_text())
    assert report == result.report()
    assert report["labels"] == {
        "bright": {
            "value": 1,
            "model": "bright",
            "code": {"value": "85756007", "scheme": "SCT", "meaning": "Tissue"},
            "site": None,
            "side": None,
            "colour": "#ff8e26",
            "volume_ml": pytest.approx(0.3),
            "voxels": 30,
            "components": 1,
            "mean_intensity": 90,
            "cut_off": True,
            "removed_ml": 0,
            "removed_components": 0,
        }
    }
    assert report["scan"] == {
        "modality": "MR",
        "size": [14, 12, 10],
        "spacing_mm": [1, 2, 5],
        "slices_segmented": [0, 10],
    }
    assert report["model"] == {"name": "bright", "sha256": "ab" * 32}
    assert (report["backend"], report["device"], report["precision"]) == ("identity", "cpu", "fp32")
    assert report["timings_s"] == result.timings
    assert "cut off" in report["warnings"][0]


def test_an_absent_organ_has_no_mean():
    label = threshold_result(Scan(np.zeros((4, 5, 6)), np.eye(4))).report()["labels"]["bright"]
    assert (label["volume_ml"], label["mean_intensity"], label["cut_off"]) == (0, None, False)


@pytest.mark.parametrize(("blank_slices", "mean"), [(1, 70), (4, None)])
def test_voxels_that_are_not_numbers_are_left_out_of_the_mean(blank_slices, mean):
    voxels = np.full((4, 5, 6), 70.0)
    result = threshold_result(Scan(voxels.copy(), np.eye(4)))
    voxels[:blank_slices] = np.nan
    assert replace(result, scan=Scan(voxels, np.eye(4))).report()["labels"]["bright"]["mean_intensity"] == mean


@pytest.mark.parametrize("dtype", ["u1", "i2", "u2", "i8", "f4", "f8"])
def test_means_of_many_labels_in_one_pass(dtype):
    random = np.random.default_rng(0)
    mask = random.choice([0, 3, 4, 255], (5, 6, 4)).repeat(3, axis=2)
    voxels = random.uniform(100, 250, mask.shape).astype(dtype)
    if voxels.dtype.kind == "f":
        voxels[0, 0], voxels[1, :, 2] = np.nan, np.inf
    result = labelled_result(Scan(voxels, np.eye(4)), mask, {3: "a", 4: "b", 9: "absent", 255: "c"})
    counted = mask * np.isfinite(voxels)
    means = {name: voxels[counted == value].mean(dtype=float) for value, name in ((3, "a"), (4, "b"), (255, "c"))}
    assert result.mean_intensities == pytest.approx(means | {"absent": None})


def test_the_report_gives_reasons_doubt_and_what_clean_up_removed():
    result, reason = threshold_result(phantom()), Caveat("implausible_volume", "it is too small")
    organ = replace(result.organs[0], removed_voxels=1000, removed_components=2)
    report = replace(result, organs=(organ,), reasons=(reason,), doubt=1.5, warnings=["a host's own", reason]).report()
    coded = {"code": "implausible_volume", "message": "it is too small"}
    assert (report["implausible"], report["reasons"], report["doubt"]) == (True, [coded], 1.5)
    assert report["caveats"] == [coded, {"code": "note", "message": "a host's own"}]
    assert report["models"] == [{"name": "bright", "sha256": result.models[0].sha256, "precision": "fp32"}]
    label = report["labels"]["bright"]
    assert (label["removed_ml"], label["removed_components"]) == (pytest.approx(1.1 * 0.9 * 2.5), 2)
