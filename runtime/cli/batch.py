"""`slabseg batch`."""

import argparse
from pathlib import Path

from runtime.support.command import MODEL_HELP, Commands, add_backend_options, backend_options
from runtime.writers.kinds import KINDS

EXTRAS = [name.replace("_", "-") for name, kind in KINDS.items() if name != "mask" and not kind.needs_probabilities]


def add_command(commands: Commands) -> None:
    batch = commands.add_parser("batch", help="segment every scan under a folder; run it again to resume")
    batch.set_defaults(action=_batch)
    batch.add_argument("folder", type=Path, help="searched for volume files, DICOM series and zips")
    batch.add_argument("--model", required=True, help=MODEL_HELP)
    batch.add_argument("-o", "--output", required=True, type=Path, metavar="FOLDER", help="for masks and volumes.csv")
    add_backend_options(batch)
    batch.add_argument(
        "--also", nargs="+", default=[], choices=EXTRAS, metavar="KIND", help="for each scan: %(choices)s"
    )
    batch.add_argument("--ray", metavar="ADDRESS", help="run on a Ray cluster: HOST:PORT, auto, or local to start one")


def _batch(arguments: argparse.Namespace) -> None:
    from runtime.batch.run import run_batch
    from runtime.batch.worker import Settings
    from runtime.model.file import Model

    settings = Settings(Model.load(arguments.model), **backend_options(arguments))
    run_batch(arguments.folder, arguments.output, settings, arguments.also, arguments.ray)
