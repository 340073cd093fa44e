"""Several models in one read, chosen labels, and corrected masks."""

import json
from dataclasses import replace

import numpy as np
import pytest

from runtime import ModalityError, ModelError, Scan, SegmentationError, Segmenter, read_scan
from runtime.cli import main
from runtime.model.file import Model
from tests.archives import save_nifti, save_threshold_model
from tests.models import DENSE, tiny_model
from tests.phantoms import phantom, threshold_result

# A ramp along x, so that each level marks another part.
SCAN = Scan(np.pad(np.broadcast_to(np.arange(5, 100, 10, np.int16), (4, 6, 10)), 2), np.eye(4))


@pytest.fixture
def models(tmp_path):
    return [save_threshold_model(tmp_path / f"{level}.slabseg", level) for level in (0.7, 0.3)]


def renamed(path, **changes):
    return replace(model := Model.load(path), spec=replace(model.spec, **changes))


def test_the_earlier_model_keeps_an_overlap(models):
    shares = []
    with Segmenter([renamed(models[0], name="high"), renamed(models[1], name="low")]) as segmenter:
        result = segmenter.segment(SCAN, probabilities=True, progress=shares.append)
    np.testing.assert_array_equal(result.mask, np.select([SCAN.voxels > 70, SCAN.voxels > 30], [1, 2]))
    assert segmenter.labels == {"bright": 1, "bright (low)": 2}
    assert result.volumes_ml == pytest.approx({"bright": 0.072, "bright (low)": 0.096})
    assert [warning.code for warning in result.warnings] == ["overlap"] and result.model_name == "high+low"
    np.testing.assert_array_equal(result.probabilities > 0.5, [SCAN.voxels > 70, SCAN.voxels > 30])
    assert shares == sorted(shares) and 0.5 in shares and shares[-1] == 1


def test_labels_run_only_their_models_and_keep_their_values(models):
    with Segmenter([models[0], renamed(models[1], labels=("dim",))]) as segmenter:
        result = segmenter.segment(SCAN, labels=["dim"])
        with pytest.raises(ModelError, match="no label 'liver'; choose from bright, dim"):
            segmenter.segment(SCAN, labels=["liver"])
    np.testing.assert_array_equal(result.mask, 2 * (SCAN.voxels > 30))
    assert list(result.volumes_ml) == ["dim"] and len(result.models) == 1


def test_one_label_of_several_is_that_part_of_the_whole_mask():
    with Segmenter(tiny_model(replace(DENSE, classes=3))) as segmenter:
        whole = segmenter.segment(phantom(), probabilities=True)
        largest = max(whole.organs, key=lambda organ: organ.voxels)
        other = next(organ for organ in whole.organs if organ is not largest)
        for organ in (largest, other):
            part = segmenter.segment(phantom(), labels=[organ.name], probabilities=True)
            np.testing.assert_array_equal(part.mask, whole.mask * (whole.mask == organ.value))
            np.testing.assert_array_equal(part.probabilities, whole.probabilities[[organ.value - 1]])


def test_a_model_for_another_modality_is_refused_or_can_be_left_out(models):
    scan = replace(SCAN, modality="MR")
    with Segmenter([renamed(models[0], modality="CT", labels=("bone",)), models[1]]) as segmenter:
        with pytest.raises(ModalityError):
            segmenter.segment(scan)
        assert segmenter.labels_for(scan) == ["bright"]


def test_more_labels_than_a_mask_holds_are_refused(models):
    with pytest.raises(ModelError, match="400 labels together"):
        Segmenter([renamed(path, labels=tuple(f"{path.name}{n}" for n in range(200))) for path in models])


def test_the_command_runs_every_model_and_needs_no_output(models, tmp_path, capsys):
    command = ["segment", str(save_nifti(SCAN, tmp_path / "scan.nii")), *(f"--model={path}" for path in models)]
    assert main([*command, "--json"]) == 0
    assert [label["voxels"] for label in json.loads(capsys.readouterr().out)["labels"].values()] == [72, 96]
    assert main([*command, "-o", str(tmp_path / "mask.nii")]) == 0
    assert np.unique(read_scan(tmp_path / "mask.nii").voxels).tolist() == [0, 1, 2]


def test_absent_labels_are_one_warning():
    result = threshold_result(phantom())
    organs = tuple(replace(result.organs[0], value=value, name=f"rib {value}") for value in range(1, 101))
    warnings = replace(result, organs=organs).with_mask(result.mask).warnings
    assert warnings[1:] == ["no rib 2, rib 3, rib 4 or 96 more was found"]


def test_a_corrected_mask_is_measured_anew_and_the_old_one_cannot_be_edited():
    result = threshold_result(phantom())
    with pytest.raises(ValueError, match="read-only"):
        result.mask[0] = 1
    (mask := result.mask.copy())[0] = 1
    corrected = result.with_mask(mask)
    mask[1] = 1
    assert corrected.organs[0].voxels == result.organs[0].voxels + 37 * 30 == corrected.mask.sum()
    assert [warning.code for warning in corrected.warnings] == ["edited", "cut_off"]
    for wrong in (mask[1:], mask * 2, mask * 0.5, mask * np.int16(256)):
        with pytest.raises(SegmentationError, match="the mask"):
            result.with_mask(wrong)
