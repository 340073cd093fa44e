"""TotalSegmentator's tasks, from the weights that the user has, through its own resampling and merging."""

import argparse
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from export.importers.assemble import Imported
from export.importers.nnunet.folder import FINAL, ModelFolder, find_models
from export.importers.nnunet.trained import Trained
from export.importers.totalsegmentator_labels import CT_PARTS, MR_PARTS
from runtime.errors import ModelError
from runtime.model.patches import Part, Patches
from runtime.model.spec import Channel, ModelSpec
from runtime.model.steps import Resample


class Task(NamedTuple):
    """The structures of its `parts` by data set, and the data set of the one `fast` model that holds them all."""

    modality: str
    parts: dict[int, list[str]]
    fast: int


TASKS = {"total": Task("CT", CT_PARTS, 297), "total_mr": Task("MR", MR_PARTS, 852)}
MM, FAST_MM, STEP = 1.5, 3.0, 0.8
THIRDS_ABOVE = 512 * 512 * 900


def recognises(arguments: argparse.Namespace) -> bool:
    return bool(arguments.task)


def convert(arguments: argparse.Namespace) -> Imported:
    task, found = TASKS[arguments.task], find_models(arguments.source)
    names = list(chain(*task.parts.values()))
    structures = {task.fast: names} if arguments.fast else task.parts
    command = f"{arguments.task}{' --fast' * arguments.fast}"
    folders = [_folder_of(number, found, command) for number in structures]
    models = [Trained(folder, folder.folds(["0"], FINAL), FINAL) for folder in folders]
    parts = [
        _part(model, [0, *(names.index(name) + 1 for name in held)])
        for model, held in zip(models, structures.values(), strict=True)
    ]
    mm = FAST_MM if arguments.fast else MM
    patches = Patches(
        parts=tuple(parts),
        orientation="RAS",
        steps=(Resample((mm, mm, mm), align="corners", method="linear", truncate=True),),
        thirds_above=None if arguments.fast else THIRDS_ABOVE,
    )
    spec = ModelSpec.imported(
        name=f"{arguments.task}{'_fast' * arguments.fast}",
        labels={value: names[value - 1] for part in parts for value in part.values if value},
        channels=(Channel(task.modality, task.modality),),
        patches=patches,
    )
    return Imported(
        spec=spec,
        networks=chain.from_iterable(model.networks() for model in models),
        origin=f"TotalSegmentator's task {command} (Wasserthal and others), whose makers ask that you cite it",
        licence="Apache-2.0, as TotalSegmentator states for this task",
        facts={"Data sets": ", ".join(folder.data_set for folder in folders), "Grid": f"{mm} mm"},
    )


def _folder_of(number: int, found: list[ModelFolder], command: str) -> ModelFolder:
    of_data_set = [folder for folder in found if folder.data_set.startswith(f"Dataset{number}_")]
    folders = [folder for folder in of_data_set if folder.name.endswith("__nnUNetPlans__3d_fullres")]
    if not folders:
        raise ModelError(
            f"{command} needs the weights Dataset{number}_*, which are not in this folder; TotalSegmentator keeps those"
            " that it has downloaded in ~/.totalsegmentator/nnunet/results"
        )
    if len(folders) > 1:
        listed = " and ".join(f"{folder.data_set}/{folder.name}" for folder in folders)
        raise ModelError(f"{command} could use any of {listed}; move all but one away")
    return folders[0]


def _part(model: Trained, values: list[int]) -> Part:
    classes = len(model.part.values)
    if len(model.channels) > 1 or model.classes.are_regions or classes > len(values):
        raise ModelError(f"{model.folder.data_set} is not TotalSegmentator 2's: it should have {len(values)} classes")
    window = replace(model.part.window, step=(STEP, STEP, STEP), mirror=())
    return replace(model.part, window=window, values=tuple(values[:classes]))
