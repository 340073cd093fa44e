"""The subcommands that need PyTorch. Each is a program of another package, which parses its own options."""

import argparse
from importlib import import_module
from typing import NamedTuple

from runtime.errors import SegmentationError
from runtime.support.command import Commands


class Program(NamedTuple):
    module: str
    extra: str
    about: str


PROGRAMS = {
    "train": Program("train.fit", "train", "train a model on a labelled folder"),
    "evaluate": Program("train.evaluate", "train", "score a model, or a folder of masks, against labels"),
    "export": Program("export.build", "export", "turn a checkpoint into a model file"),
    "import": Program("export.importers.program", "export", "turn another tool's model into a model file"),
}


def add_command(commands: Commands) -> None:
    for name, program in PROGRAMS.items():
        # With no character that starts an option, every word reaches the program, --help included.
        parser = commands.add_parser(name, help=program.about, add_help=False, prefix_chars="\0")
        parser.add_argument("words", nargs=argparse.REMAINDER)
        parser.set_defaults(action=_run, program=name)


def _run(arguments: argparse.Namespace) -> int:
    name, program = arguments.program, PROGRAMS[arguments.program]
    try:
        module = import_module(program.module)
    except ModuleNotFoundError as error:
        raise SegmentationError(f"{name} needs slabseg's [{program.extra}] extra: {error}") from error
    return int(module.main(arguments.words, prog=f"slabseg {name}"))
