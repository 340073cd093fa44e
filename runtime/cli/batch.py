"""`slabseg batch`."""

import argparse
from pathlib import Path
from typing import Any

from runtime.support.command import MODEL_HELP, Commands, add_backend_options, backend_options, positive_number
from runtime.writers.kinds import KINDS
from runtime.writers.options import add_output_options, output_options


def add_command(commands: Commands) -> None:
    batch = commands.add_parser("batch", help="segment every scan under a folder; run it again to resume")
    batch.set_defaults(action=_batch, usage_error=batch.error)
    batch.add_argument("folder", type=Path, help="searched for volume files, DICOM series and zips")
    batch.add_argument("--model", required=True, action="append", help=f"{MODEL_HELP}; repeat it for several")
    batch.add_argument("-o", "--output", type=Path, metavar="FOLDER", help="for masks and volumes.csv")
    _add_list(batch, "--labels", metavar="NAME", help="only these labels")
    kinds = [name.replace("_", "-") for name in KINDS if name != "mask"]
    _add_list(batch, "--also", choices=kinds, metavar="KIND", help="for each scan: %(choices)s")
    batch.add_argument("--accept-implausible", action="store_true", help="write and measure implausible masks too")
    batch.add_argument("--identifiers", action="store_true", help="put real patient and study IDs in the table")
    add_backend_options(batch)
    add_output_options(batch)
    batch.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: HOST:PORT, auto, or local to start one")

    rules = batch.add_argument_group("choosing series")
    _add_list(rules, "--modality", metavar="CODE", help="only these, such as CT (default: the models')")
    _add_list(rules, "--description", metavar="TEXT", help="only series whose description holds one of these")
    _add_list(rules, "--not-description", metavar="TEXT", help="no series whose description holds one of these")
    rules.add_argument("--min-thickness", type=positive_number, metavar="MM", help="no thinner slices")
    rules.add_argument("--max-thickness", type=positive_number, metavar="MM", help="no thicker slices")
    rules.add_argument("--best-of-study", action="store_true", help="one series for each study and modality")
    rules.add_argument("--dry-run", action="store_true", help="list the choice, and write nothing")


def _add_list(group: argparse._ActionsContainer, flag: str, **options: Any) -> None:
    group.add_argument(flag, nargs="+", action="extend", default=[], **options)


def _batch(arguments: argparse.Namespace) -> int:
    if not (arguments.output or arguments.dry_run):
        arguments.usage_error("name the folder for the results, such as -o masks")
    from runtime.batch.rules import SeriesRules
    from runtime.batch.run import Batch, dry_run, run_batch
    from runtime.batch.worker import Settings
    from runtime.segmenter import load_models

    also = [kind.replace("-", "_") for kind in arguments.also]
    batch = Batch(
        folder=arguments.folder,
        settings=Settings(
            load_models(arguments.model),
            labels=arguments.labels or None,
            accept_implausible=arguments.accept_implausible,
            options=output_options(arguments),
            **backend_options(arguments),
        ),
        rules=SeriesRules(
            modalities=arguments.modality,
            descriptions=arguments.description,
            not_descriptions=arguments.not_description,
            min_thickness=arguments.min_thickness,
            max_thickness=arguments.max_thickness,
            best_of_study=arguments.best_of_study,
        ),
        also=[*also, "dicom_seg"] if "dicom_sr" in also else also,  # The SR refers to the SEG.
        identifiers=arguments.identifiers,
        ray_address=arguments.ray,
    )
    if arguments.dry_run:
        dry_run(batch)
        return 0
    return run_batch(batch, arguments.output)
