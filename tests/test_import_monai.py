"""Imported MONAI bundles give the masks that MONAI's own evaluator saves."""

import json
import shutil

import numpy as np
import pytest
import torch
import yaml
from hypothesis import given, strategies

from runtime import Segmenter
from runtime.model.steps import Resample
from runtime.pipeline.patches.resampling import Regridding
from tests import bundles
from tests.bundles import (
    ARGMAX,
    INFERER,
    SPACE,
    TURN,
    UNET,
    WINDOW,
    assert_agree,
    built,
    config_for,
    inverted,
    monai_mask,
    on_image,
    on_scores,
    scan_file,
    trained,
    write_bundle,
)
from tests.oracles import agreement, imported

GAUSSIAN = INFERER | {"mode": "gaussian", "overlap": [0.3, 0.25, 0.4], "sigma_scale": 0.2}
LARGE = INFERER | {"roi_size": [32, 64, 48]}
BY_LABELS = (ARGMAX, inverted(nearest=True))
ABOVE_AIR = on_image("CropForegroundd", source_key="image", select_fn="$lambda x: x > -500", margin=[6, 1, 2])
SAME_NETWORK = {
    "probabilities go back": {},
    "logits go back": {"after": (inverted(nearest=False), ARGMAX), "inferer": GAUSSIAN},
    "labels go back": {"after": BY_LABELS, "inferer": LARGE | {"padding_mode": "replicate"}},
    "nearest resampling": {"before": (TURN, SPACE | {"mode": "nearest"}, WINDOW), "inferer": LARGE | {"cval": -1}},
    "another orientation": {"before": (WINDOW, TURN | {"axcodes": "PIL"}, SPACE | {"pixdim": [2, -1, 1.7]})},
    "crop first": {"before": (ABOVE_AIR | {"allow_smaller": True, "margin": 1}, TURN, SPACE, WINDOW)},
    "crop beyond the scan": {"before": (TURN, SPACE, ABOVE_AIR | {"k_divisible": 4}, WINDOW), "after": BY_LABELS},
    "padding": {
        "before": (
            TURN,
            SPACE,
            WINDOW,
            on_image("SpatialPadd", spatial_size=[55, -1, 40]),
            on_image("DivisiblePadd", k=7),
        )
    },
    "resized and whole": {
        "before": (TURN, on_image("Resized", spatial_size=[48, 40, 32], mode="trilinear"), WINDOW),
        "inferer": {"_target_": "SimpleInferer"},
    },
    "percentiles": {
        "before": (
            TURN,
            SPACE,
            on_image("ScaleIntensityRangePercentilesd", lower=45, upper=99, b_min=0, b_max=1, clip=True),
        )
    },
    "fixed numbers": {
        "before": (
            TURN,
            on_image("ThresholdIntensityd", threshold=-500, cval=-500),
            on_image("ShiftIntensityd", offset=10),
            on_image("NormalizeIntensityd", subtrahend=-90, divisor=200),
            on_image("ScaleIntensityd", minv=None, maxv=None, factor=-0.5),
        )
    },
    "largest piece before": {"after": (ARGMAX, on_scores("KeepLargestConnectedComponentd"), inverted(nearest=True))},
    "own values, then largest piece": {
        "after": (
            *BY_LABELS,
            on_scores("MapLabelValued", orig_labels=[1, 2, 3], target_labels=[5, 5, 9]),
            on_scores("KeepLargestConnectedComponentd", applied_labels=[9]),
        )
    },
}


@pytest.fixture(scope="module")
def weights():
    bundles.need_monai()
    return trained(built(UNET)).state_dict()


def assert_same_mask(tmp_path, config, weights, files=None, metadata=None):
    root, files = write_bundle(tmp_path / "trunk", config, weights, metadata), files or [scan_file(tmp_path)]
    model = imported(root, tmp_path / "model.slabseg", "--trust-bundle")
    return assert_agree(model, files, monai_mask(root, files, tmp_path / "theirs"))


@pytest.mark.parametrize("case", SAME_NETWORK)
def test_each_transform_and_window(tmp_path, weights, case):
    assert_same_mask(tmp_path, config_for(**SAME_NETWORK[case]), weights)


@given(
    count=strategies.integers(2, 400),
    mm=strategies.sampled_from([0.5, 0.7, 0.75, 1, 1.25, 1.5, 2.5, 3, 5]),
    wanted=strategies.sampled_from([0.5, 0.8, 1, 1.5, 2, 3]),
)
def test_the_nearest_voxel_is_monais_even_halfway_between_two(count, mm, wanted):
    bundles.need_monai()
    from monai.data import MetaTensor
    from monai.transforms import Spacing

    mm, spacing = float(np.float32(mm)), Spacing((wanted, 1, 1), mode="nearest")
    numbered = torch.arange(count).float().view(1, -1, 1, 1).repeat(1, 1, 3, 3)
    there = spacing(MetaTensor(numbered, affine=torch.tensor(np.diag([mm, 1, 1, 1]))))
    ours = Regridding(Resample((wanted, 1, 1), align="origin"), (count, 3, 3), (mm, 1, 1))
    assert ours.nearest(ours.there(0)).tolist() == there[0, :, 1, 1].tolist()
    there[:] = torch.arange(there.shape[1]).view(-1, 1, 1)
    assert ours.nearest(ours.back(0)).tolist() == spacing.inverse(there)[0, :, 1, 1].tolist()


def test_a_2d_network_runs_slice_by_slice(tmp_path):
    bundles.need_monai()
    network, inferer = UNET | {"spatial_dims": 2}, {"_target_": "SliceInferer", "roi_size": [32, 24], "spatial_dim": 2}
    weights = trained(built(network), flat=True).state_dict()
    assert_same_mask(tmp_path, config_for(network=network, inferer=inferer | {"sw_batch_size": 64}), weights)


def test_a_compiled_deeply_supervised_network_with_one_sigmoid(tmp_path):
    bundles.need_monai()
    network = {"_target_": "SegResNetDS", "init_filters": 4, "out_channels": 1, "blocks_down": [1, 1], "dsdepth": 2}
    network |= {"norm": ["GROUP", {"num_groups": 2}], "act": "MISH"}
    weights = trained(built(network), targets=lambda labels: [labels == 1], steps=70).state_dict()
    after = on_scores("Activationsd", sigmoid=True), on_scores("AsDiscreted", threshold=0.6), inverted(nearest=True)
    root = write_bundle(tmp_path / "plain", config_for(after=after, network=network), weights)
    compiled = {"state_dict": {f"_orig_mod.{name}": value for name, value in weights.items()}, "epoch": 3}
    other = write_bundle(
        tmp_path / "other",
        config_for(after=after, network=network),
        compiled,
        bundles.metadata_for(["background", "liver"]),
    )
    model, files = imported(other, tmp_path / "model.slabseg", "--trust-bundle"), [scan_file(tmp_path)]
    result = assert_agree(model, files, monai_mask(root, files, tmp_path / "theirs"))
    assert [organ.name for organ in result.organs] == ["liver"]


def test_a_zip_with_a_yaml_config_and_a_network_of_its_own(tmp_path, weights):
    root, files = write_bundle(tmp_path / "in" / "trunk", config_for(), weights), [scan_file(tmp_path)]
    theirs = monai_mask(root, files, tmp_path / "theirs")
    config = config_for(network=UNET | {"_target_": "scripts.nets.Own"})
    config["preprocessing"]["transforms"] += [on_image("RandFlipd", _disabled_=True), "%configs/more.json#last"]
    (root / "configs" / "more.json").write_text(json.dumps({"last": on_image("monai.transforms.EnsureTypeD")}))
    (root / "configs" / "inference.json").unlink()
    (root / "configs" / "inference.yaml").write_text(yaml.safe_dump(config))
    (root / "scripts").mkdir()
    (root / "scripts" / "nets.py").write_text("from monai.networks.nets import UNet\nclass Own(UNet): pass\n")
    (root / "LICENSE").write_text("\n   Apache License\n  Version 2.0\n\nTerms")
    archive = shutil.make_archive(tmp_path / "download", "zip", tmp_path / "in")
    model = imported(archive, tmp_path / "model.slabseg", "--trust-bundle")
    assert_agree(model, files, theirs)
    opened = Segmenter(model).model
    assert (opened.spec.name, opened.spec.labels, opened.spec.modality) == ("trunk", bundles.NAMES[1:], "CT")
    assert "Apache License Version 2.0" in opened.card and "Trunk 1.0, by the tests" in opened.card


def published(shared, name, **narrower):
    """A published config and its metadata, with a smaller network and patch."""
    bundles.need_monai()
    folder = shared / "models" / "monai" / name / "configs"
    config, metadata = (json.loads((folder / f"{part}.json").read_text()) for part in ("inference", "metadata"))
    config["network_def"] |= narrower
    config["inferer"]["roi_size"] = [32, 32, 16]
    intensities = [each for each in config["preprocessing"]["transforms"] if "Intensity" in each["_target_"]]
    return config, metadata, intensities


SMALL_SEGRESNET = {"init_filters": 8, "blocks_down": [1, 1], "blocks_up": [1], "dropout_prob": None}


def test_the_published_spleen_bundle(tmp_path, shared):
    config, metadata, intensities = published(shared, "spleen_ct_segmentation", channels=[4, 8], strides=[2])
    network = trained(built(config["network_def"]), intensities, targets=lambda labels: [labels != 1, labels == 1])
    result = assert_same_mask(tmp_path, config, network.state_dict(), metadata=metadata)
    assert [organ.name for organ in result.organs] == ["spleen"]


def test_the_published_whole_body_bundle_blends_features_for_its_104_labels(tmp_path, shared):
    config, metadata, intensities = published(shared, "wholeBody_ct_segmentation", **SMALL_SEGRESNET)
    network = trained(built(config["network_def"]), intensities, steps=50)
    result = assert_same_mask(tmp_path, config, network.state_dict(), metadata=metadata)
    assert (len(result.organs), result.organs[-1].name) == (104, "urinary_bladder")
    assert Segmenter(tmp_path / "model.slabseg").model.spec.patches.parts[0].features == 8


def test_the_published_brats_bundle_ranks_its_regions(tmp_path, shared, capsys):
    config, metadata, intensities = published(shared, "brats_mri_segmentation", **SMALL_SEGRESNET)
    contrasts = [lambda x, gain=gain: np.where(x > -900, 900 + gain * x, 0).astype(np.int16) for gain in (1, -1, 2, -2)]
    network = trained(
        built(config["network_def"]),
        intensities,
        channels=lambda voxels: [contrast(voxels) for contrast in contrasts],
        targets=lambda labels: [np.isin(labels, (1, 2)), labels > 0, labels == 2],
        steps=70,
        air=False,
    )
    files = [scan_file(tmp_path, change=contrast, name=str(number)) for number, contrast in enumerate(contrasts)]
    result = assert_same_mask(tmp_path, config, network.state_dict(), files, metadata)
    assert {o.value: o.name for o in result.organs if o.voxels} == {
        1: "Tumor core",
        2: "Whole tumor",
        4: "Enhancing tumor",
    }
    assert "orientation_assumed" in [warning.code for warning in result.warnings]
    assert "--orientation" in capsys.readouterr().err
    told = imported(tmp_path / "trunk", tmp_path / "told.slabseg", "--trust-bundle", "--orientation", "LPS")
    turned = [scan_file(tmp_path, "RAS", contrast, f"turned{number}") for number, contrast in enumerate(contrasts)]
    by_name = dict(zip(("T1c", "T1", "T2", "FLAIR"), turned, strict=True))
    assert agreement(Segmenter(told).segment(by_name).mask[:, ::-1, ::-1], result.mask) > 0.999


def test_the_published_prostate_bundle_takes_the_nearest_label_and_says_so(tmp_path, shared, capsys):
    config, metadata, intensities = published(
        shared, "prostate_mri_anatomy", dropout=0, channels=[8, 16], strides=[2], num_res_units=1
    )
    network = trained(built(config["network_def"]), intensities, targets=lambda x: [x % 2 == 0, x == 1, x == 3])
    files = [scan_file(tmp_path, change=lambda voxels: voxels + 1000, spacing=(0.71, 0.43, 0.41))]
    model = imported(
        write_bundle(tmp_path / "a", config, network.state_dict(), metadata), tmp_path / "a.slabseg", "--trust-bundle"
    )
    assert "nearest label" in capsys.readouterr().err
    config["postprocessing"]["transforms"][2]["nearest_interp"] = True
    nearest = write_bundle(tmp_path / "b", config, network.state_dict(), metadata)
    assert_agree(model, files, monai_mask(nearest, files, tmp_path / "theirs"))
