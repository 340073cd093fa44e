import json
from dataclasses import replace

import numpy as np
import pytest

from runtime import Scan
from tests.phantoms import threshold_result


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
