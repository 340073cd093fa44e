"""What a fine-tuned model takes from its parent, the model that `--init` names."""

from dataclasses import asdict, replace
from typing import Any

import numpy as np

from export.convert import from_model
from export.errors import TrainingError
from export.labelled.dataset import Dataset
from export.networks import Network
from runtime.model.file import Model
from runtime.pipeline.clean_up import clean_up
from runtime.support.terminal import say
from train.recipe import read_settings

FINE_TUNING_RATE = 5e-4
# Clean-up that would take more than this of the true labels belongs to another organ.
HARMLESS_SHARE = 0.02
# What keeps a shipped model from forgetting the scans that it was taught to cope with.
REHEARSED = ("augmentation", "phantom_share", "half_scale_share", "lookalike_share")


def inherit(parent: Model, dataset: Dataset, chosen: dict[str, Any]) -> dict[str, Any]:
    """The `chosen` settings, over the parent's."""
    spec = parent.spec
    network = asdict(from_model(parent)[1])
    if spec.channel_modalities not in (("any",) * len(dataset.modalities), dataset.modalities):
        raise TrainingError(
            f"the {spec.name} model is for {' + '.join(spec.channel_modalities)}, but dataset.json says"
            f" {' + '.join(dataset.modalities)}; train without --init, or correct the channel's name"
        )
    ours, theirs = tuple(dataset.channels), spec.channel_names
    if ours != theirs and sorted(ours) == sorted(theirs):
        raise TrainingError(f"the {spec.name} model takes its channels in this order: {', '.join(theirs)}")
    del network["classes"], network["channels"]
    for name, value in network.items():
        if name != "batch_norm" and chosen.get(name, value) != value:
            raise TrainingError(f"{name} is fixed at {value} by the model to fine-tune")
    preprocessing = {
        "spacing": [mm or 0 for mm in spec.spacing],
        "normalisation": asdict(spec.normalisation),
        "other_normalisations": [asdict(channel.normalisation) for channel in spec.inputs[1:]],
        "keep": spec.slabs.keep,
        "context_mm": spec.slabs.context_mm,
        "plane_size": spec.plane_size,
        "ends_inside": spec.slabs.ends_inside,
    }
    return {"learning_rate": FINE_TUNING_RATE} | preprocessing | _safeguards(parent, dataset) | chosen | network


def load_weights(parent: Model, dataset: Dataset, network: Network) -> None:
    weights = from_model(parent)[0].state_dict()
    order = _label_order(parent, dataset)
    for name, fresh in network.head.state_dict(prefix="head.").items():
        weights[name] = fresh if order is None else weights[name][order]
    network.load_state_dict(weights)


def lineage(parent: Model) -> dict[str, str]:
    return {"name": parent.spec.name, "sha256": parent.sha256, "card": parent.card}


def _label_order(parent: Model, dataset: Dataset) -> list[int] | None:
    """For each of the data's labels, the parent's. None if they are others."""
    theirs = [name.casefold() for name in parent.spec.labels]
    ours = [name.casefold() for name in dataset.labels.values()]
    if sorted(ours) == sorted(theirs):
        return [theirs.index(name) for name in ours]
    return [0] if len(ours) == len(theirs) == 1 else None


def _safeguards(parent: Model, dataset: Dataset) -> dict[str, Any]:
    """A few validation cases hold no head or neck, so tuning on them would drop what guards against those."""
    spec = parent.spec
    if _label_order(parent, dataset) is None or spec.timing_only:
        return {}
    renamed = {name.casefold() for name in spec.labels} != {name.casefold() for name in dataset.labels.values()}
    if renamed and _share_cleaned_away(parent, dataset) > HARMLESS_SHARE:
        say(f"the {spec.name} model's clean-up would remove parts of these labels, so it is chosen anew")
        return {}
    safeguards = {"threshold": spec.threshold, "clean_up": asdict(spec.clean_up)}
    if not renamed and spec.name in Model.shipped() and Model.load(spec.name).sha256 == parent.sha256:
        safeguards |= {name: value for name, value in read_settings(spec.name).items() if name in REHEARSED}
    return safeguards


def _share_cleaned_away(parent: Model, dataset: Dataset) -> float:
    rule = replace(parent.spec, labels=tuple(dataset.labels.values()))
    shares = []
    for scan, mask in map(dataset.read, dataset.cases()):
        before = int(np.count_nonzero(mask))
        clean_up(mask, rule, scan.voxel_ml, voxel_mm=scan.spacing[::-1])
        shares.append((before - np.count_nonzero(mask)) / max(before, 1))
    return float(np.mean(shares))
