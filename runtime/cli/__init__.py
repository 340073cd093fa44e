"""The `slabseg` command. Each module here adds its subcommand, and imports what that needs only when it runs."""

import argparse
import gc
import logging
import os
import pkgutil
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

from runtime.errors import CancelledError
from runtime.support import software
from runtime.support.command import run_command


def console() -> None:
    """`main`, in a process of its own."""
    # Collecting after the libraries' imports, and again at exit, takes a tenth of a short job and frees nothing.
    gc.set_threshold(200_000)
    # Unwinding, unlike dying, removes a half-written file of the patient's voxels.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    engine_log = logging.getLogger("runtime.backends.tensorrt.engine")  # Says when a build of minutes starts.
    engine_log.setLevel(logging.INFO)
    engine_log.addHandler(logging.StreamHandler())
    status = main()
    _drop_unprintable_output()
    if status == CancelledError.exit_status:
        os._exit(status)  # Python would wait for a scan that is still being read.
    gc.freeze()
    sys.exit(status)


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog=software.NAME, description="Segment organs in CT and MRI scans.")
    parser.add_argument("--version", action="version", version=f"{software.NAME} {software.VERSION}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in pkgutil.iter_modules(__path__):
        if not module.name.startswith("_"):
            import_module(f"{__name__}.{module.name}").add_command(commands)
    return run_command(parser, lambda arguments: arguments.action(arguments), argv)


def _drop_unprintable_output() -> None:
    """Python would otherwise try a closed pipe again at exit, and turn a finished job's status into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
