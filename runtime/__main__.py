"""The command's process: what `cli.main` should not do to a program that merely calls it."""

import gc
import os
import sys

from runtime.errors import CancelledError


def console() -> None:
    # Collecting after the libraries' imports, and again at exit, takes a tenth of a short job and frees nothing.
    gc.set_threshold(200_000)
    try:
        status = _run()
    except KeyboardInterrupt:
        status = CancelledError.exit_status
    _drop_unprintable_output()
    if status == CancelledError.exit_status:
        os._exit(status)  # Python would wait for a scan that is still being read.
    gc.freeze()
    sys.exit(status)


def _run() -> int:
    """It imports what it needs here, where Ctrl-C is already caught."""
    import logging
    import signal

    from runtime.cli import main

    # Unwinding, unlike dying, removes a half-written file of the patient's voxels.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    engine_log = logging.getLogger("runtime.backends.tensorrt.engine")  # Says when a build of minutes starts.
    engine_log.setLevel(logging.INFO)
    engine_log.addHandler(logging.StreamHandler())
    return main()


def _drop_unprintable_output() -> None:
    """Python would otherwise try a closed pipe again at exit, and turn a finished job's status into 120."""
    for stream in filter(None, (sys.stdout, sys.stderr)):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())


if __name__ == "__main__":
    console()
