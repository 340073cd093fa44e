"""MONAI itself: bundles with tiny trained networks, and the masks that its evaluator saves for them."""

import copy
import json
import warnings
from importlib.util import find_spec
from unittest import mock

import numpy as np
import torch

from export.importers.program import main as run_import
from runtime import Segmenter
from tests.oracles import agreement, one_thread, read_mask, save, trunk
from tests.processes import need

FP32_AGREEMENT, DEFAULT_AGREEMENT = 0.999, 0.995
NAMES = ("background", "liver", "lesion", "spleen")
UNET = {"_target_": "UNet", "spatial_dims": 3, "in_channels": 1, "out_channels": 4, "channels": [8, 16]}
UNET |= {"strides": [2], "num_res_units": 1, "norm": "batch"}
INFERER = {"_target_": "SlidingWindowInferer", "roi_size": [24, 24, 16], "sw_batch_size": 8, "overlap": 0.5}


def need_monai():
    need(find_spec("monai") and find_spec("ignite"), "monai and pytorch-ignite")


def on_image(name, **arguments):
    return {"_target_": name, "keys": "image", **arguments}


def on_scores(name, **arguments):
    return {"_target_": name, "keys": "pred", **arguments}


def inverted(nearest):
    return on_scores("Invertd", transform="@preprocessing", orig_keys="image", nearest_interp=nearest)


TURN, SPACE = on_image("Orientationd", axcodes="RAS"), on_image("Spacingd", pixdim=[2.0, 2.1, 1.9])
WINDOW = on_image("ScaleIntensityRanged", a_min=-500, a_max=300, b_min=-1, b_max=1, clip=True)
SOFTMAX, ARGMAX = on_scores("Activationsd", softmax=True), on_scores("AsDiscreted", argmax=True)


def config_for(before=(TURN, SPACE, WINDOW), after=None, *, network=UNET, inferer=INFERER):
    load = on_image("LoadImaged", ensure_channel_first=True)
    after = (SOFTMAX, inverted(nearest=False), ARGMAX) if after is None else after
    loader = {"_target_": "CheckpointLoader", "load_path": "$@bundle_root + '/models/model.pt'"}
    config = {
        "bundle_root": ".",
        "output_dir": "masks",
        "layers": network,
        "net": "$@layers.to('cpu')",
        "preprocessing": {"_target_": "Compose", "transforms": [load, *before]},
        "dataset": {"_target_": "Dataset", "data": "$1 / 0", "transform": "@preprocessing"},
        "dataloader": {"_target_": "DataLoader", "dataset": "@dataset"},
        "inferer": inferer,
        "saver": on_scores("SaveImaged", output_dir="@output_dir", print_log=False),
        "evaluator": {
            "_target_": "SupervisedEvaluator",
            "device": "cpu",
            "val_data_loader": "@dataloader",
            "network": "@net",
            "inferer": "@inferer",
            "postprocessing": {"_target_": "Compose", "transforms": [*after, "@saver"]},
            "val_handlers": [loader | {"load_dict": {"model": "@net"}}],
        },
        "run": ["$@evaluator.run()"],
    }
    return copy.deepcopy(config)


def metadata_for(names=NAMES):
    ends = {"inputs": {"image": {"modality": "CT", "num_channels": 1, "channel_def": {"0": "image"}}}}
    ends["outputs"] = {"pred": {"channel_def": {str(number): name for number, name in enumerate(names)}}}
    return {"name": "Trunk", "version": "1.0", "authors": "the tests", "network_data_format": ends}


def write_bundle(root, config, weights, metadata=None):
    for folder in ("configs", "models"):
        (root / folder).mkdir(parents=True)
    (root / "configs" / "inference.json").write_text(json.dumps(config))
    (root / "configs" / "metadata.json").write_text(json.dumps(metadata or metadata_for()))
    torch.save(weights, root / "models" / "model.pt")
    return root


def built(entry, seed=0):
    from monai.bundle import ConfigParser

    torch.manual_seed(seed)
    return ConfigParser({"entry": copy.deepcopy(entry)}).get_parsed_content("entry")


@one_thread()
def trained(network, intensities=(WINDOW,), *, channels=lambda x: [x], targets=None, steps=250, flat=False, air=True):
    """On the phantom, as [x, y, z]. `targets` makes a sigmoid's from its labels. With `air`, it also sees corners."""
    voxels, labels = (array.T for array in trunk())
    data = {"image": torch.tensor(np.stack(channels(voxels)), dtype=torch.float32)}
    for transform in intensities:
        data = built(transform | {"keys": "image"})(data)
    image, truth = torch.tensor(np.asarray(data["image"])), np.stack(targets(labels)) if targets else labels
    truth = torch.tensor(truth, dtype=torch.float32 if targets else torch.int64)
    loss = torch.nn.BCEWithLogitsLoss() if targets else torch.nn.CrossEntropyLoss()
    optimiser, random = torch.optim.Adam(network.parameters(), 0.03), np.random.default_rng(0)
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, steps)
    for _ in range(steps):
        corners = random.integers(0, np.subtract(labels.shape, 16), (4, 3))
        if air:
            corners[1] = random.integers(0, 2, 3) * np.subtract(labels.shape, 16)
        corners[0] = random.choice(np.argwhere(labels == 2)) - 8  # The lesion is too small to be left to chance.
        boxes = [(..., slice(x, x + 16), slice(y, y + 16), slice(z, z + 16)) for x, y, z in corners]
        patches, wanted = (torch.stack([volume[box] for box in boxes]) for volume in (image, truth))
        if flat:
            patches, wanted = (batch[..., ::4].movedim(-1, 0).flatten(0, 1) for batch in (patches, wanted))
        optimiser.zero_grad()
        scores = network.train()(patches)
        loss(scores[0] if isinstance(scores, list) else scores, wanted).backward()
        optimiser.step()
        schedule.step()
    return network.eval()


def scan_file(folder, orientation="LPS", change=lambda voxels: voxels, name="scan", spacing=(2.37, 1.53, 1.61)):
    return save(folder / f"{name}.nii.gz", change(trunk((28, 56, 60), seed=1)[0]), spacing, orientation)


def monai_mask(root, files, output):
    """What the bundle's own `run` saves."""
    from monai.bundle import ConfigParser
    from monai.transforms import NormalizeIntensity

    parser = ConfigParser()
    parser.read_config(root / "configs" / "inference.json")
    data = [{"image": list(map(str, files)) if files[1:] else str(files[0])}]
    parser.update({"bundle_root": str(root), "output_dir": str(output), "dataset::data": data})
    parser["dataloader::num_workers"] = 0

    def keep_the_values(transform, scores):
        """Since MONAI 1.6, Invertd gives scores the scan's mean and deviation, which no bundle intends."""
        transform.pop_transform(scores)
        return scores

    with mock.patch.object(NormalizeIntensity, "inverse", keep_the_values, create=True), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if "checkpointloader" in parser:
            parser.get_parsed_content("checkpointloader")(parser.get_parsed_content("evaluator"))
        parser.get_parsed_content("run")
    (saved,) = output.rglob("*.nii.gz")
    return read_mask(saved)


def assert_agree(model, files, theirs, **options):
    assert 0.02 < (theirs > 0).mean() < 0.6, "the network has not learnt enough to tell"
    for precision, least in (("fp32", FP32_AGREEMENT), ("auto", DEFAULT_AGREEMENT)):
        with Segmenter(model, precision=precision, **options) as segmenter:
            result = segmenter.segment(files)
        print(f"agreement in {precision}: {agreement(result.mask, theirs):.5f}")
        assert agreement(result.mask, theirs) >= least
    return result


def refusal(capsys, source, *options):
    assert run_import([str(source), "-o", str(source.with_suffix(".slabseg")), *map(str, options)]) == 4
    assert not source.with_suffix(".slabseg").exists()
    (line,) = capsys.readouterr().err.splitlines()
    return line
