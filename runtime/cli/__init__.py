"""The `slabseg` command. Each module here adds its subcommand, and imports what that needs only when it runs."""

import argparse
import pkgutil
from collections.abc import Sequence
from importlib import import_module

from runtime.support import software
from runtime.support.command import run_command


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=software.NAME, description="Segment organs in CT and MRI scans.")
    parser.add_argument("--version", action="version", version=f"{software.NAME} {software.VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").add_command(commands)
    return run_command(parser, lambda arguments: arguments.action(arguments), argv)
