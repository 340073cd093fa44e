"""An nnU-Net v2 results folder or exported zip, as `nnUNetv2_predict` and its post-processing would run it."""

import argparse
from dataclasses import replace

from export.importers.assemble import Imported
from export.importers.nnunet.folder import FINAL, ModelFolder, find_models
from export.importers.nnunet.trained import Trained
from runtime.errors import ModelError
from runtime.model.patches import Patches
from runtime.model.spec import CleanUp, ModelSpec

UNKNOWN_ORIENTATION = (
    "nnU-Net does not record the orientation of its training files. Like nnU-Net, this model assumes that each file has"
    " it, and may otherwise swap left and right. For DICOM, or to be safe, import with --orientation or --training-scan"
)
NOT_ITS_ROUTE = "these weights will run as nnU-Net runs them; for TotalSegmentator's own masks, import with --task"


def recognises(arguments: argparse.Namespace) -> bool:
    return bool(find_models(arguments.source))


def convert(arguments: argparse.Namespace) -> Imported:
    folder, checkpoint = _choose(find_models(arguments.source), arguments.configuration), arguments.checkpoint or FINAL
    fold_named = [name.removeprefix("fold_")] if (name := arguments.source.name).startswith("fold_") else None
    trained = Trained(folder, folder.folds(arguments.folds or fold_named, checkpoint), checkpoint)
    part, orientation = trained.part, trained.orientation or arguments.orientation
    if arguments.orientation not in (None, orientation) and not arguments.training_scan:
        raise ModelError(f"this model's reader turns every scan to {orientation}, so it takes no --orientation")
    if arguments.no_mirroring:
        part = replace(part, window=replace(part.window, mirror=()))
    with trained.reading():
        groups = folder.post_processing(trained.folds)
    data_set = str(trained.plans.get("dataset_name", "nnU-Net"))
    spec = ModelSpec.imported(
        name=data_set,
        labels=trained.classes.names,
        channels=trained.channels,
        patches=Patches((part,), orientation=orientation),
        clean_up=CleanUp(largest_of=groups),
    )
    licence = trained.data_set.get("licence") or trained.data_set.get("license")
    return Imported(
        spec=spec,
        networks=trained.networks(),
        origin=f"nnU-Net v2: {data_set}, trained by {trained.trainer}",
        licence=f"{licence}, as dataset.json states for its data" if licence else None,
        facts={
            "Configuration": trained.configuration,
            "Folds": ", ".join(trained.folds),
            "Mirror images of each patch": str(2 ** len(part.window.mirror)),
            "Post-processing": "; ".join(f"largest piece of {'+'.join(map(str, g))}" for g in groups) or "none",
            "Orientation": orientation or "each file's own",
        },
        notes=(UNKNOWN_ORIENTATION,) * (not orientation) + (NOT_ITS_ROUTE,) * ("TotalSeg" in folder.data_set),
    )


def _choose(folders: list[ModelFolder], configuration: str | None) -> ModelFolder:
    matches = [f for f in folders if not configuration or f"__{f.name}".endswith(f"__{configuration}")]
    if len(matches) == 1:
        return matches[0]
    if len({folder.data_set for folder in folders}) > 1:
        data_sets = ", ".join(dict.fromkeys(folder.data_set for folder in folders))
        raise ModelError(f"name one data set's folder, or a --task for TotalSegmentator; here are {data_sets}")
    names = ", ".join(folder.name for folder in matches or folders)
    raise ModelError(f"choose one model with --configuration, by its whole name or its end: {names}")
