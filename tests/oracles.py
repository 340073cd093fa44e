"""nnU-Net and TotalSegmentator themselves: tiny models that nnU-Net's trainer trains, and both tools' masks."""

import copy
import json
import os
import sys
from contextlib import contextmanager
from importlib.util import find_spec
from itertools import islice
from unittest import mock

import nibabel
import numpy as np
import torch
from scipy.ndimage import gaussian_filter

from export.importers.program import main as run_import
from tests.processes import need, offline, run

ORGANS = {"liver": 1, "lesion": 2, "spleen": 3}
LABELS = {"background": 0, **ORGANS}
SHAPE, SPACING = (34, 46, 52), (2.0, 2.0, 2.0)
PLAIN, RESIDUAL = "PlainConvUNet", "ResidualEncoderUNet"


def need_oracles():
    need(find_spec("nnunetv2") and find_spec("totalsegmentator"), "nnunetv2 and TotalSegmentator")


def trunk(shape=SHAPE, seed=0, outside=-1000):
    """A CT [z, y, x] with a liver on one side, a lesion in that, and a spleen on the other; and their labels."""
    random = np.random.default_rng(seed)
    grid = np.meshgrid(*(np.linspace(-1, 1, size) for size in shape), indexing="ij", sparse=True)

    def inside(centre, radii):
        moved = np.add(centre, random.uniform(-0.04, 0.04, 3))
        return sum(((axis - middle) / radius) ** 2 for axis, middle, radius in zip(grid, moved, radii, strict=True)) < 1

    labels = np.zeros(shape, np.uint8)
    labels[inside((0, -0.05, 0.3), (0.8, 0.58, 0.42))] = 1
    labels[inside((0.1, -0.1, 0.3), (0.4, 0.28, 0.22))] = 2
    labels[inside((-0.3, 0.15, -0.48), (0.5, 0.4, 0.25)) | inside((0.65, -0.2, -0.4), (0.2, 0.2, 0.16))] = 3
    body = inside((0, 0, 0), (3, 0.86, 0.9))
    voxels = gaussian_filter(np.take([-80.0, 80, -260, 260], labels), 0.5) + random.normal(0, 12, shape)
    return np.where(body, voxels, outside).astype(np.int16), labels


def save(path, voxels, spacing=SPACING, orientation="RAS"):
    """`voxels` and `spacing` are (z, y, x) towards S, A and R; the file's axes run towards `orientation`."""
    image = nibabel.Nifti1Image(voxels.T, np.diag([*spacing[::-1], 1]))
    turn = nibabel.orientations
    nibabel.save(image.as_reoriented(turn.ornt_transform(*map(turn.axcodes2ornt, ("RAS", orientation)))), path)
    return path


def plans_for(patch=(16, 24, 24), *, network=PLAIN, features=(8, 16, 16), schemes=("CT",), spacing=SPACING):
    """Plans in today's format, with the one configuration `3d_fullres` or `2d`."""
    axes, stages = len(patch), len(features)
    architecture = {
        "n_stages": stages,
        "features_per_stage": list(features),
        "conv_op": f"torch.nn.modules.conv.Conv{axes}d",
        "kernel_sizes": [[3] * axes] * stages,
        "strides": [[1] * axes] + [[2] * axes] * (stages - 1),
        "n_conv_per_stage" if network == PLAIN else "n_blocks_per_stage": [2 if network == PLAIN else 1] * stages,
        "n_conv_per_stage_decoder": [2 if network == PLAIN else 1] * (stages - 1),
        "conv_bias": True,
        "norm_op": f"torch.nn.modules.instancenorm.InstanceNorm{axes}d",
        "norm_op_kwargs": {"eps": 1e-5, "affine": True},
        "dropout_op": None,
        "dropout_op_kwargs": None,
        "nonlin": "torch.nn.LeakyReLU",
        "nonlin_kwargs": {"inplace": True},
    }
    configuration = {
        "data_identifier": "data",
        "preprocessor_name": "DefaultPreprocessor",
        "batch_size": 2,
        "batch_dice": True,
        "patch_size": list(patch),
        "spacing": list(spacing[-axes:]),
        "normalization_schemes": [f"{scheme}Normalization" for scheme in schemes],
        "use_mask_for_norm": [False] * len(schemes),
        "architecture": {
            "network_class_name": f"dynamic_network_architectures.architectures.unet.{network}",
            "arch_kwargs": architecture,
            "_kw_requires_import": ["conv_op", "norm_op", "dropout_op", "nonlin"],
        },
    }
    for kind, order in (("data", 3), ("seg", 1), ("probabilities", 1)):
        options = {"is_seg": kind == "seg", "order": order, "order_z": 0, "force_separate_z": None}
        configuration[f"resampling_fn_{kind}"] = "resample_data_or_seg_to_shape"
        configuration[f"resampling_fn_{kind}_kwargs"] = options
    measured = {"mean": 60.0, "std": 150.0, "percentile_00_5": -600.0, "percentile_99_5": 290.0, "min": -700.0}
    return {
        "dataset_name": "Dataset001_Trunk",
        "plans_name": "nnUNetPlans",
        "image_reader_writer": "SimpleITKIO",
        "transpose_forward": [0, 1, 2],
        "transpose_backward": [0, 1, 2],
        "label_manager": "LabelManager",
        "configurations": {"3d_fullres" if axes == 3 else "2d": configuration},
        "foreground_intensity_properties_per_channel": {str(n): measured for n in range(len(schemes))},
    }


def in_first_format(plans):
    plans = copy.deepcopy(plans)
    for configuration in plans["configurations"].values():
        given = configuration.pop("architecture")["arch_kwargs"]
        configuration |= {
            "UNet_class_name": PLAIN,
            "UNet_base_num_features": given["features_per_stage"][0],
            "unet_max_num_features": given["features_per_stage"][-1],
            "n_conv_per_stage_encoder": given["n_conv_per_stage"],
            "n_conv_per_stage_decoder": given["n_conv_per_stage_decoder"],
            "num_pool_per_axis": [given["n_stages"] - 1] * len(configuration["patch_size"]),
            "pool_op_kernel_sizes": given["strides"],
            "conv_kernel_sizes": given["kernel_sizes"],
        }
    return plans


def data_set_for(labels=LABELS, channels=("CT",), **others):
    names = {str(number): name for number, name in enumerate(channels)}
    return {"channel_names": names, "labels": labels, "numTraining": 3, "file_ending": ".nii.gz", **others}


def second_channel(voxels):
    return np.where(voxels > -900, 500 - voxels, 0).astype(np.int16)


@contextmanager
def one_thread():
    """Sums then have one order, so the same weights are learnt on any number of cores."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def train(scratch, plans, data_set, *, seed=0, steps=120):
    """The checkpoint that nnU-Net's trainer writes. It gets Adam and plain patches, to learn quickly."""
    places = {f"nnUNet_{name}": str(scratch) for name in ("raw", "preprocessed", "results")}
    with mock.patch.dict(os.environ, places | {"nnUNet_compile": "0"}), one_thread():
        from nnunetv2.training.nnUNetTrainer.nnUNetTrainer import nnUNetTrainer

        torch.manual_seed(seed)
        name = next(iter(plans["configurations"]))
        given = copy.deepcopy(plans) | {"continue_training": False}
        trainer = nnUNetTrainer(given, name, 0, data_set, torch.device("cpu"))
        trainer.enable_deep_supervision = False
        with mock.patch("nnunetv2.training.nnUNetTrainer.nnUNetTrainer.infer_dataset_class"):
            trainer.initialize()
        trainer.configure_rotation_dummyDA_mirroring_and_inital_patch_size()
        trainer.optimizer = torch.optim.Adam(trainer.network.parameters(), 0.01)
        losses = [trainer.train_step(batch)["loss"] for batch in islice(_batches(trainer, data_set, seed), steps)]
        trainer.logger.log("train_losses", np.mean(losses or [0.0]), 0)
        trainer.save_checkpoint(str(scratch / "checkpoint.pth"))
    return torch.load(scratch / "checkpoint.pth", weights_only=False)


def _batches(trainer, data_set, seed):
    settings, random = trainer.configuration_manager, np.random.default_rng(seed)
    cases, patch = [], (1, *settings.patch_size)[-3:]
    for number in range(3):
        voxels, labels = trunk(seed=10 + number)
        channels = np.stack([voxels, second_channel(voxels)][: len(data_set["channel_names"])])
        preprocessor = settings.preprocessor_class(verbose=False)
        image = preprocessor.run_case_npy(
            channels, None, {"spacing": SPACING}, trainer.plans_manager, settings, data_set
        )
        regions = trainer.label_manager.foreground_regions if trainer.label_manager.has_regions else None
        cases.append((image[0], np.stack([np.isin(labels, r) for r in regions]) if regions else labels[None]))
    while True:
        pairs = []
        for number in random.integers(len(cases), size=2 if patch[0] > 1 else 8):
            starts = random.integers(np.subtract(SHAPE, patch) + 1)
            box, flips = (..., *map(slice, starts, starts + patch)), tuple(1 + np.flatnonzero(random.random(3) < 0.5))
            pairs.append([np.flip(a[box], flips).reshape(-1, *settings.patch_size) for a in cases[number]])
        images, targets = (torch.from_numpy(np.stack(each)) for each in zip(*pairs, strict=True))
        yield {"data": images, "target": targets if targets.dtype == torch.bool else targets.short()}


def write_results(root, plans, data_set, checkpoints, *, trainer="nnUNetTrainer", configuration=None):
    """A model's folder as training leaves it, with a fold for each checkpoint."""
    configuration = configuration or next(iter(plans["configurations"]))
    folder = root / plans["dataset_name"] / f"{trainer}__nnUNetPlans__{configuration}"
    for fold, checkpoint in enumerate(checkpoints):
        (folder / f"fold_{fold}").mkdir(parents=True)
        arguments = checkpoint["init_args"] | {"configuration": configuration}
        torch.save(checkpoint | {"init_args": arguments}, folder / f"fold_{fold}" / "checkpoint_final.pth")
    (folder / "plans.json").write_text(json.dumps(plans))
    (folder / "dataset.json").write_text(json.dumps(data_set))
    return folder


def imported(source, path, *options):
    assert run_import([str(source), "-o", str(path), *map(str, options)]) == 0
    return path


def read_mask(path):
    return np.asarray(nibabel.load(path).dataobj).T


def nnunet_mask(folder, files, output, *, folds=None, mirroring=True):
    """What `nnUNetv2_predict` writes, without its worker processes."""
    from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor

    predictor = nnUNetPredictor(use_mirroring=mirroring, device=torch.device("cpu"), allow_tqdm=False)
    predictor.initialize_from_trained_model_folder(str(folder), folds)
    with one_thread():
        predictor.predict_from_files_sequential([list(map(str, files))], [str(output)])
    return read_mask(f"{output}.nii.gz")


def totalsegmentator_home(root):
    """Its settings, with usage reports off. Returns the folder for its weights."""
    (weights := root / "nnunet" / "results").mkdir(parents=True)
    settings = {"totalseg_id": "test", "send_usage_stats": False, "prediction_counter": 0}
    (root / "config.json").write_text(json.dumps(settings | {"statistics_disclaimer_shown": True}))
    return weights


def totalsegmentator_folder(weights, task, fast, number, plans, data_set, checkpoint):
    """Under the names that it looks for, since it would download any folder that it missed."""
    from totalsegmentator import map_tasks_config as tables

    trainer = tables.TASK_CONFIGS[task]["sub_modes"]["fast" if fast else "default"]["trainer"]
    named = plans | {"dataset_name": tables.TASK_ID_WEIGHTS_CONFIGS[number]["foldername"]}
    return write_results(weights, named, data_set, [checkpoint], trainer=trainer)


# Its workers would each import PyTorch again for each part, and such small networks gain nothing from threads.
_TOTALSEGMENTATOR = """
import json, multiprocessing, sys
multiprocessing.cpu_count = lambda: 1
from nnunetv2.inference.predict_from_raw_data import nnUNetPredictor
import totalsegmentator.nnunet
from totalsegmentator.python_api import totalsegmentator
nnUNetPredictor.predict_from_files = lambda self, *places, **_: self.predict_from_files_sequential(*places)
for job in json.loads(sys.argv[1]):
    totalsegmentator(ml=True, device="cpu", quiet=True, **job)
"""


def run_totalsegmentator(home, jobs):
    """Each job is the keywords of its Python API. It runs with no network."""
    done = run(
        *offline(), sys.executable, "-c", _TOTALSEGMENTATOR, json.dumps(jobs, default=str), TOTALSEG_HOME_DIR=home
    )
    assert done.returncode == 0, done.stderr


def agreement(ours, theirs):
    """The share of the voxels that either calls foreground on which the two agree."""
    either = (ours > 0) | (theirs > 0)
    return float(np.mean(ours[either] == theirs[either]))
