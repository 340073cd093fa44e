"""Masks beyond a model's limits are refused, and right ones are not."""

import json
import pickle
from contextlib import nullcontext
from dataclasses import asdict, replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.ndimage import gaussian_filter

from export.labelled.dataset import Dataset
from export.limits import measure_limits
from runtime import ImplausibleError, Scan, ScanError, Segmenter, Stream, read_scan
from runtime.backends.base import Backend, BlockingLane
from runtime.cli import main
from runtime.model.file import Model
from runtime.model.limits import LabelLimits, Limits, card_with_limits
from runtime.model.spec import CleanUp, ModelSpec, Normalisation
from runtime.pipeline.run import segment_scan
from runtime.pipeline.suitability import check_suitable
from runtime.pipeline.window import find_window
from tests.archives import save_nifti, save_threshold_model
from tests.labelled import save
from tests.models import edited
from tests.phantoms import ORIENTATIONS, THRESHOLD_SPEC, phantom, restored_scan, slices_of

LIMITS = Limits(shell_mm=2, removed_share=0.3, labels=(LabelLimits(max_ml=10, mean_hu=(50, 200)),))
SPEC = replace(THRESHOLD_SPEC, modality="CT", limits=LIMITS, clean_up=CleanUp(keep_largest=True))
# Sure where a voxel is under 39 or over 61.
STEEP = Backend("steep", "cpu", "fp32", [BlockingLane(lambda slab: 20 * (slab[:, :, 2:-2] - 0.5))])


def body(change=lambda voxels: None, blur=0.0):
    scan = phantom()
    voxels = gaussian_filter(scan.voxels.astype(np.float32), (0, blur, blur))
    voxels[:, 0] = 10  # So that no slice is blank.
    change(voxels)
    return replace(scan, voxels=voxels)


def codes(scan, spec=SPEC, **options):
    return [reason.code for reason in segment_scan(scan, spec, STEEP, **options).reasons]


def unsure(voxels):
    voxels[(gaussian_filter(voxels, 2) > 10) & (voxels < 50)] = 45


def second_body(voxels):
    voxels[:, 31:, :] = 100 * (np.arange(30) < 9)


def blank_slices(voxels):
    voxels[13:15] = 0


def metal(voxels):
    voxels[voxels > 50] = 900


def test_a_right_mask_passes_whole_in_a_range_and_cut_by_the_view():
    result = segment_scan(body(blur=1), SPEC, STEEP)
    assert result.reasons == () and 0 < result.doubt < 1 and result.warnings == []
    assert codes(body(blur=1), slices=range(9, 12)) == codes(replace(body(), voxels=body().voxels[10:])) == []


def test_a_scan_without_the_organ_is_not_implausible():
    result = segment_scan(replace(body(), voxels=np.full((5, 9, 9), 45)), SPEC, STEEP)
    assert (result.reasons, result.doubt, [warning.code for warning in result.warnings]) == ((), 0, ["absent"])


@pytest.mark.parametrize(
    ("change", "code"),
    [(unsure, "outline"), (second_body, "pieces"), (blank_slices, "blank_slices"), (metal, "intensity")],
)
def test_each_sign_is_a_reason(change, code):
    assert codes(body(change)) == [f"implausible_{code}"]


def test_a_wrong_voxel_size_is_a_reason():
    assert codes(replace(body(), affine=np.diag([2.0, 2, 3, 1]))) == ["implausible_volume"]


@pytest.mark.parametrize("orientation", ORIENTATIONS[::7])
def test_doubt_far_from_the_mask_does_not_count_in_any_storage_order(orientation):
    def pad(voxels):
        voxels[:, 34:] = 45

    plain, padded = body(blur=1), restored_scan(body(pad, blur=1), *orientation)
    shells = [segment_scan(scan, SPEC, STEEP).models[0].shell_mm for scan in (plain, padded)]
    assert shells[0] > 0.2 and shells[1] == pytest.approx(shells[0])


def test_a_label_that_is_usually_cut_off_gets_no_warning_for_it():
    cut = replace(body(), voxels=body().voxels[10:])
    usual = replace(SPEC, limits=replace(LIMITS, labels=(LabelLimits(max_ml=10, usually_cut_off=True),)))
    assert [warning.code for warning in segment_scan(cut, SPEC, STEEP).warnings] == ["cut_off"]
    assert (result := segment_scan(cut, usual, STEEP)).warnings == [] and result.organs[0].cut_off


def test_clean_up_reports_what_it_removed():
    scan = replace(body(second_body), affine=np.diag([2.0, 2, 2, 1]))
    result = segment_scan(scan, replace(SPEC, limits=None), STEEP)
    assert (result.organs[0].removed_voxels, result.organs[0].removed_components) == (23 * 6 * 9, 1)
    assert result.warnings == ["clean-up removed 10 ml of stray bright"] and result.doubt is None


def right_side_only(slab):
    """Takes what is bright on the patient's right for its organ, and is less sure of what is dimmer."""
    logits = 20 * (slab[:, :, 2:-2] - 0.5)
    logits[..., slab.shape[-1] // 2 :] = -10
    return logits


def two_organs(mirrored):
    """A large, sharp one on the right, and a small, blurred one on the left."""
    voxels = np.zeros((12, 32, 32), np.float32)
    voxels[2:10, 10:20, 20:28] = 70
    voxels = gaussian_filter(voxels, (0, 2, 2))
    voxels[2:10, 6:26, 2:13], voxels[:, 0] = 100, 10
    return Scan(voxels[..., ::-1] if mirrored else voxels, np.eye(4))


@pytest.mark.parametrize("streamed", [False, True])
def test_a_doubtful_or_small_mask_is_refused_where_the_mirror_image_gives_a_likelier_one(streamed):
    backend = Backend("one-sided", "cpu", "fp32", [BlockingLane(right_side_only)])

    def reasons(scan, limits):
        spec = replace(SPEC, limits=limits, slabs=replace(SPEC.slabs, any_depth=True))
        if not streamed:
            return [reason.code for reason in segment_scan(scan, spec, backend).reasons]
        stream = Stream(SimpleNamespace(spec=spec, sha256=""), lambda: nullcontext(backend), None, False, 64)
        for piece in slices_of(replace(scan, modality="CT", voxels=np.where(scan.voxels > 0, scan.voxels, -1000))):
            stream.push(piece)
        return [reason.code for reason in stream.finish(accept_implausible=True).reasons]

    wrong = segment_scan(two_organs(mirrored=True), SPEC, backend)
    any_mean = replace(LIMITS, labels=(LabelLimits(max_ml=10),))
    doubtful, sure = (replace(any_mean, shell_mm=wrong.models[0].shell_mm / doubt) for doubt in (0.9, 0.6))
    ours = sum(wrong.volumes_ml.values())
    assert reasons(two_organs(mirrored=True), doubtful) == []
    assert reasons(two_organs(mirrored=True), replace(sure, one_sided_ml=ours)) == []
    for limits in (replace(doubtful, one_sided_ml=ours), replace(sure, one_sided_ml=4 * ours)):
        assert reasons(two_organs(mirrored=True), limits) == ["implausible_mirrored"]
        assert reasons(two_organs(mirrored=False), replace(limits, one_sided_ml=100)) == []


def test_a_doubtful_mask_stays_where_the_mirror_image_gives_the_same():
    shell_mm = segment_scan(body(blur=1), SPEC, STEEP).models[0].shell_mm
    assert codes(body(blur=1), replace(SPEC, limits=replace(LIMITS, shell_mm=shell_mm / 0.9, one_sided_ml=100))) == []


@pytest.fixture
def strict(tmp_path):
    """A model file whose every mask is too large."""
    path = save_threshold_model(tmp_path / "strict.slabseg")
    limits = Limits(shell_mm=1000, removed_share=1, labels=(LabelLimits(max_ml=1),))
    path.write_bytes(edited(path.read_bytes(), spec=asdict(replace(Model.load(path).spec, limits=limits))))
    return path


def test_segment_raises_with_the_marked_result_unless_it_is_accepted(strict):
    with Segmenter(strict) as segmenter:
        with pytest.raises(ImplausibleError, match="check the voxel size") as refusal:
            segmenter.segment(phantom())
        accepted = segmenter.segment(phantom(), accept_implausible=True)
    for error in (refusal.value, pickle.loads(pickle.dumps(refusal.value))):
        assert [reason.code for reason in error.reasons] == ["implausible_volume"]
        np.testing.assert_array_equal(error.result.mask, phantom().voxels > 50)
    assert accepted.reasons == refusal.value.reasons == tuple(accepted.warnings)


def test_a_stream_is_judged_as_the_whole_scan_is(strict):
    with Segmenter(strict) as segmenter:
        stream, whole = segmenter.stream(), segmenter.segment(phantom(), accept_implausible=True)
        for piece in slices_of(phantom()):
            stream.push(piece)
        with pytest.raises(ImplausibleError):
            stream.finish()
        assert stream.finish(accept_implausible=True).models[0].shell_mm == pytest.approx(whole.models[0].shell_mm)


def test_the_command_writes_only_the_preview_and_report(strict, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    save_nifti(phantom(), tmp_path / "scan.nii")
    command = f"segment scan.nii --model {strict.name} -o o.nii --mesh o.stl --preview o.png --report o.json".split()
    assert main([*command, "--json"]) == 7
    error = json.loads(capsys.readouterr().out)["error"]
    assert (error["code"], error["reasons"][0]["code"]) == ("implausible", "implausible_volume")
    assert sorted(path.name for path in tmp_path.glob("o.*")) == ["o.json", "o.png"]
    assert main([*command, "--accept-implausible"]) == 0
    assert "check the voxel size" in capsys.readouterr().err and read_scan("o.nii").voxels.any()


def test_limits_measured_on_right_masks_pass_those_and_refuse_an_unsure_one(tmp_path):
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "CT"}, "labels": {"background": 0, "bright": 1}}')
    for number in range(3):
        voxels = body(blur=0.8 + number / 10).voxels
        save(voxels, tmp_path / f"imagesTr/{number}_0000.nii")
        save((voxels > 50).view(np.uint8), tmp_path / f"labelsTr/{number}.nii")
    dataset, unlimited = Dataset.open(tmp_path), replace(SPEC, limits=None)
    few, more = (measure_limits(unlimited, STEEP, dataset, dataset.cases()[-count:]) for count in (1, 3))
    assert few.shell_mm > more.shell_mm and not more.one_sided_ml and not more.labels[0].usually_cut_off
    spec = ModelSpec.from_json(json.loads(json.dumps(asdict(replace(SPEC, limits=more)))))
    assert spec.limits == more and codes(body(blur=1), spec) == []
    assert codes(body(unsure), spec) == ["implausible_outline"]
    inverse = Backend("inverse", "cpu", "fp32", [BlockingLane(lambda slab: 20 * (0.5 - slab[:, :, 2:-2]))])
    assert measure_limits(unlimited, inverse, dataset, dataset.cases()) is None


def test_scans_without_the_organ_bound_the_room_that_few_cases_get(tmp_path):
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "CT"}, "labels": {"background": 0, "bright": 1}}')
    save(voxels := body(blur=1).voxels, tmp_path / "imagesTr/a_0000.nii")
    save((voxels > 50).view(np.uint8), tmp_path / "labelsTr/a.nii")
    dataset, stray = Dataset.open(tmp_path), body(blur=1.5)
    alone, bound = (measure_limits(SPEC, STEEP, dataset, dataset.cases(), no_organ=scans) for scans in ([], [stray]))
    assert bound.shell_mm < alone.shell_mm and codes(stray, replace(SPEC, limits=bound)) == ["implausible_outline"]


def test_a_model_that_marks_the_wrong_organ_in_a_mirrored_scan_is_one_sided(tmp_path):
    (tmp_path / "dataset.json").write_text('{"channel_names": {"0": "CT"}, "labels": {"background": 0, "bright": 1}}')
    scan = two_organs(mirrored=False)
    scan = replace(scan, voxels=np.where(scan.voxels > 0, scan.voxels, -1000))
    scan.voxels[2:10, 6:26, 13] = 45  # An unsure rim.
    for name, voxels in (("imagesTr/a_0000.nii", scan.voxels), ("labelsTr/a.nii", (scan.voxels == 100).view(np.uint8))):
        (tmp_path / name).parent.mkdir()
        save_nifti(replace(scan, voxels=voxels), tmp_path / name)
    dataset, backend = Dataset.open(tmp_path), Backend("one-sided", "cpu", "fp32", [BlockingLane(right_side_only)])
    for seconds in (np.inf, 0):
        limits = measure_limits(SPEC, backend, dataset, dataset.cases(), seconds=seconds)
        assert limits.one_sided_ml == pytest.approx(1.8, abs=0.1)


def test_a_card_states_its_limits_once_or_that_it_has_none():
    without = card_with_limits("# A card", None, ("bright",))
    card = card_with_limits(without, LIMITS, ("bright",))
    assert "no limits" in without and "no limits" not in card and "the bright mask is over 10 ml" in card
    assert card_with_limits(card, LIMITS, ("bright",)) == card


def head():
    """Noisy air around tissue of several brightnesses."""
    random = np.random.default_rng(0)
    return np.abs(random.normal(0, 4, (23, 37, 30))) + (phantom().voxels > 0) * random.uniform(50, 400, (23, 37, 30))


@pytest.mark.parametrize(
    ("where", "value"),
    [(np.s_[:, :2], -400), (np.s_[:, :, :9], -32768), (np.s_[3, 3, 3], 1e9), (np.s_[:4, :4, :4], 9000), (0, np.nan)],
)
def test_an_mris_window_ignores_padding_and_markers(where, value):
    marked, rule = head(), Normalisation("percentile", 1, 99)
    marked[where] = value
    np.testing.assert_allclose(find_window(marked, rule, is_mr=True), find_window(head(), rule), atol=3)


def test_a_standardised_mri_keeps_its_negative_values():
    voxels, rule = gaussian_filter(head(), 1), Normalisation("percentile", 1, 99)
    standard = (voxels - voxels.mean()) / voxels.std()
    assert find_window(standard, rule, is_mr=True) == find_window(standard, rule)


def trunk():
    random, inside = np.random.default_rng(0), phantom().voxels > 0
    tissue = random.choice([-100, 40, 400, 700, 1000], inside.shape, p=[0.3, 0.55, 0.08, 0.04, 0.03])
    return np.where(inside, tissue, -1000) + random.normal(0, 15, inside.shape)


@pytest.mark.parametrize("padding", [None, -1024, -2000, -3024])
@pytest.mark.parametrize(
    ("offset", "cause"), [(0, None), (1000, "not applied"), (1024, "not applied"), (-1024, "twice")]
)
def test_a_ct_with_a_wrong_intercept_is_refused_however_it_is_padded(offset, cause, padding):
    voxels = trunk() + offset
    if padding:
        voxels[:, :4] = padding
    if not cause:
        assert check_suitable(Scan(voxels, np.eye(4)), SPEC) is None
        return
    with pytest.raises(ScanError, match=f"Hounsfield units, but .*{cause}"):
        check_suitable(Scan(voxels, np.eye(4)), SPEC)


def test_a_ct_model_refuses_other_units():
    with pytest.raises(ScanError, match="this scan's are MGML"):
        check_suitable(Scan(trunk(), np.eye(4), "CT", units="MGML"), SPEC)


def test_a_few_huge_voxels_are_refused_before_any_work():
    with pytest.raises(ScanError, match="too coarse"):
        segment_scan(
            Scan(np.ones((16, 16, 16)), np.diag([150.0, 150, 150, 1])), replace(SPEC, spacing=(2, 2, 2)), STEEP
        )
