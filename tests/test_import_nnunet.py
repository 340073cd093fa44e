"""Imported nnU-Nets give nnU-Net's own masks, feature by feature."""

import pickle
import shutil

import numpy as np
import pytest

from runtime import Segmenter
from runtime.pipeline.patches import feed
from tests import oracles
from tests.oracles import data_set_for, imported, nnunet_mask, plans_for, save, trunk, write_results

FP32_AGREEMENT, DEFAULT_AGREEMENT = 0.999, 0.995
# Networks as small as these get OpenVINO by default, where full-size ones may get our own kernels.
CHOICES = [({"precision": "fp32"}, FP32_AGREEMENT), ({"backend": "numba"}, FP32_AGREEMENT), ({}, DEFAULT_AGREEMENT)]
# On no axis the plans' own, so that every scan is resampled there and back.
SCAN_SHAPE, SCAN_SPACING = (30, 60, 64), (2.3, 1.5, 1.6)


@pytest.fixture(scope="module")
def folds(tmp_path_factory):
    oracles.need_oracles()
    return [oracles.train(tmp_path_factory.mktemp("run"), plans_for(), data_set_for(), seed=seed) for seed in (0, 1)]


def assert_agree(model, files, theirs, labels=3):
    assert len(np.unique(theirs)) > labels and (theirs > 0).mean() > 0.02, "the network has not learnt enough to tell"
    for options, least in CHOICES:
        with Segmenter(model, **options) as segmenter:
            share = oracles.agreement(segmenter.segment(files).mask, theirs)
        print(f"agreement with {options}: {share:.5f}")
        assert share >= least


def assert_same_mask(tmp_path, plans, checkpoints, files, *, data_set=None, mirroring=False, **naming):
    folder = write_results(tmp_path, plans, data_set or data_set_for(), checkpoints, **naming)
    model = imported(folder, tmp_path / "model.slabseg", *["--no-mirroring"] * (not mirroring))
    assert_agree(model, files, nnunet_mask(folder, files, tmp_path / "theirs", mirroring=mirroring))
    return model


def scan_file(tmp_path, shape=SCAN_SHAPE, spacing=SCAN_SPACING, orientation="RAS", change=lambda x: x, **options):
    return [save(tmp_path / "scan.nii.gz", change(trunk(shape, **options)[0]), spacing, orientation)]


def with_settings(**changes):
    plans = plans_for()
    plans["configurations"]["3d_fullres"] |= changes
    return plans


def test_the_defaults_mirror_and_average_every_fold(tmp_path, folds, monkeypatch):
    monkeypatch.setattr(feed, "LARGE_PATCH_VOXELS", 0)  # The folds hand back their memory, as full-size ones do.
    model = assert_same_mask(tmp_path, plans_for(), folds, scan_file(tmp_path), mirroring=True)
    (part,) = Segmenter(model).model.spec.patches.parts
    assert (part.folds, part.window.mirror) == (2, (0, 1, 2))


def test_one_chosen_fold_from_an_exported_zip_mirrors_the_checkpoints_axes(tmp_path, folds):
    limited = [fold | {"inference_allowed_mirroring_axes": (0, 1)} for fold in folds]
    folder, files = write_results(tmp_path / "results", plans_for(), data_set_for(), limited), scan_file(tmp_path)
    archive = shutil.make_archive(tmp_path / "exported", "zip", tmp_path / "results")
    model = imported(archive, tmp_path / "model.slabseg", "--folds", 1)
    assert_agree(model, files, nnunet_mask(folder, files, tmp_path / "theirs", folds=[1]))


def test_the_first_format_of_plans(tmp_path, folds):
    with pytest.warns(UserWarning, match="old nnU-Net plans"):
        assert_same_mask(tmp_path, oracles.in_first_format(plans_for()), folds[:1], scan_file(tmp_path))


def test_an_inherited_low_resolution_configuration_pads_a_small_scan(tmp_path, folds):
    plans = plans_for()
    plans["configurations"]["3d_lowres"] = {"inherits_from": "3d_fullres", "spacing": [2.4] * 3, "patch_size": [32] * 3}
    assert_same_mask(tmp_path, plans, folds[:1], scan_file(tmp_path), configuration="3d_lowres")


@pytest.mark.parametrize("orientation", ["RAS", "SRA"])
def test_thick_slices_along_any_axis(tmp_path, folds, orientation):
    files = scan_file(tmp_path, (14, 70, 76), (5.0, 1.3, 1.3), orientation)
    assert_same_mask(tmp_path, plans_for(), folds[:1], files)


@pytest.mark.parametrize("reader", ["NibabelIO", "NibabelIOWithReorient", "SimpleITKIOWithReorient"])
def test_readers_and_transposed_axes(tmp_path, folds, reader):
    changes = {"image_reader_writer": reader, "transpose_forward": [2, 0, 1], "transpose_backward": [1, 2, 0]}
    assert_same_mask(tmp_path, plans_for() | changes, folds[:1], scan_file(tmp_path, orientation="PIL"))


def test_plans_that_resample_with_pytorch_on_every_backend(tmp_path, folds):
    functions = {f"resampling_fn_{kind}": "resample_torch_fornnunet" for kind in ("data", "probabilities")}
    plans = with_settings(**functions, **{f"{name}_kwargs": {"force_separate_z": None} for name in functions})
    files = scan_file(tmp_path, (14, 70, 76), (5.0, 1.3, 1.3))
    model = assert_same_mask(tmp_path, plans, folds[:1], files)
    for backend in ("onnxruntime", "torch"):
        mask = Segmenter(model, backend=backend, device="cpu").segment(files).mask
        assert oracles.agreement(mask, oracles.read_mask(tmp_path / "theirs.nii.gz")) >= FP32_AGREEMENT


def as_bytes(voxels):
    return np.where(voxels > -900, (voxels + 600) / 3.6, 0).clip(0, 255).astype(np.uint8)


@pytest.mark.parametrize(
    ("scheme", "masked", "change"),
    [
        ("ZScore", False, as_bytes),
        ("ZScore", True, as_bytes),
        ("No", False, lambda voxels: ((voxels.clip(-600, 290) - 60) / 150).astype(np.float32)),
        ("RescaleTo01", False, as_bytes),
        ("RGBTo01", False, as_bytes),
    ],
)
def test_each_normalisation_after_cropping_to_the_nonzero_box(tmp_path, folds, scheme, masked, change):
    plans = with_settings(normalization_schemes=[f"{scheme}Normalization"], use_mask_for_norm=[masked])
    files = scan_file(tmp_path, change=change)
    assert_same_mask(tmp_path, plans, folds[:1], files, data_set=data_set_for(channels=["grey"]))


def test_its_post_processing(tmp_path, folds):
    from nnunetv2.postprocessing import remove_connected_components as theirs

    folder, files = write_results(tmp_path, plans_for(), data_set_for(), folds[:1]), scan_file(tmp_path)
    functions = [theirs.remove_all_but_largest_component_from_segmentation] * 2
    keywords = [{"labels_or_regions": [np.int64(1), np.int64(2)]}, {"labels_or_regions": np.int64(3)}]
    (folder / "crossval_results_folds_0").mkdir()
    (folder / "crossval_results_folds_0" / "postprocessing.pkl").write_bytes(pickle.dumps((functions, keywords)))
    raw = nnunet_mask(folder, files, tmp_path / "theirs", mirroring=False)
    cleaned = theirs.apply_postprocessing(raw, functions, keywords)
    assert oracles.agreement(raw, cleaned) < 0.99
    model = imported(folder, tmp_path / "model.slabseg", "--no-mirroring")
    assert_agree(model, files, cleaned)
    with Segmenter(model, precision="fp32") as segmenter:
        result, uncleaned = segmenter.segment(files), segmenter.segment(files, clean_up=False)
    assert oracles.agreement(uncleaned.mask, raw) >= FP32_AGREEMENT
    assert sum(organ.removed_voxels for organ in result.organs) == (result.mask != uncleaned.mask).sum()


def test_a_residual_encoder_with_two_channels_and_regions_of_its_own_values(tmp_path):
    oracles.need_oracles()
    plans = plans_for(network=oracles.RESIDUAL, schemes=("CT", "ZScore"))
    regions = {"background": 0, "whole liver": [1, 2], "lesion": 2, "spleen": [3]}
    data_set = data_set_for(regions, channels=("CT", "PET"), regions_class_order=[7, 4, 20])
    checkpoint = oracles.train(tmp_path, plans, data_set)
    second = save(tmp_path / "second.nii.gz", oracles.second_channel(trunk(SCAN_SHAPE)[0]), SCAN_SPACING)
    files = [*scan_file(tmp_path), second]
    model = assert_same_mask(tmp_path / "results", plans, [checkpoint], files, data_set=data_set)
    result = Segmenter(model).segment({"PET": files[1], "CT": files[0]})
    assert {organ.value: organ.name for organ in result.organs} == {4: "lesion", 7: "whole liver", 20: "spleen"}
    assert "nested_regions" in [warning.code for warning in result.warnings]


def test_a_2d_network_with_an_ignore_label(tmp_path):
    oracles.need_oracles()
    plans, data_set = plans_for((32, 40)), data_set_for(oracles.LABELS | {"ignore": 4})
    checkpoint = oracles.train(tmp_path, plans, data_set)
    assert_same_mask(tmp_path / "results", plans, [checkpoint], scan_file(tmp_path), data_set=data_set, mirroring=True)


def test_probabilities_are_nnunets(tmp_path, folds):
    import torch
    from nnunetv2.imageio.simpleitk_reader_writer import SimpleITKIO
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    folder, files = write_results(tmp_path, plans_for(), data_set_for(), folds), scan_file(tmp_path)
    predictor = nnUNetPredictor(use_mirroring=False, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), None)
    _, theirs = predictor.predict_single_npy_array(*SimpleITKIO().read_images([str(files[0])]), None, None, True)
    model = imported(folder, tmp_path / "model.slabseg", "--no-mirroring")
    difference = np.abs(
        Segmenter(model, precision="fp32").segment(files, probabilities=True).probabilities - theirs[1:]
    )
    # Its FP16 sums lose digits along the scan's edges, where the Gaussian is tiny.
    assert difference[:, 3:-3, 6:-6, 6:-6].max() < 0.005
