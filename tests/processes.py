"""Running the product in a process of its own."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from runtime.sample import SAMPLE

ROOT = Path(__file__).parents[1]


def process_options(*command, cwd=ROOT, **changes):
    """For subprocess. `changes` are to the environment; None removes a variable."""
    environment = {k: str(v) for k, v in (os.environ | {"PYTHONPATH": ROOT} | changes).items() if v is not None}
    return {"args": list(map(str, command)), "cwd": cwd, "env": environment, "text": True}


def run(*command, timeout=240, **options):
    return subprocess.run(**process_options(*command, **options), timeout=timeout, capture_output=True)


def run_script(script, *arguments, prefix=(), **options):
    """Runs Python source that has `Segmenter` and `SAMPLE`, and returns what it wrote once it has succeeded."""
    preamble = f"from runtime import Segmenter\nSAMPLE = {str(SAMPLE)!r}\n"
    done = run(*prefix, sys.executable, "-c", preamble + script, *arguments, **options)
    assert done.returncode == 0, done.stderr
    return done


def need(available, what):
    """Skip without it, except in CI, which installs everything."""
    if not available:
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def offline():
    """A command prefix for a network namespace that holds nothing."""
    need(shutil.which("unshare") and run("unshare", "-rn", "true").returncode == 0, "user and network namespaces")
    return "unshare", "-rn"
