"""`slabseg batch` against a shell loop over `slabseg segment`. The target is 1.5 times as fast."""

import shutil
import subprocess
import sys

import pytest

from runtime import Segmenter
from runtime.sample import SAMPLE
from tests.processes import ROOT

SCANS = 8
COMMANDS = {
    "slabseg batch": '"$0" -m runtime batch "$1" --model brain -o "$2"',
    "shell loop": 'for scan in "$1"/*; do "$0" -m runtime segment "$scan" --model brain -o "$2/${scan##*/}"; done',
}


@pytest.fixture(scope="module")
def heads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("heads")
    for number in range(SCANS):
        shutil.copyfile(SAMPLE, folder / f"{number}.nii.gz")
    # Fill the caches, so that neither side pays for compiling.
    with Segmenter("brain") as segmenter:
        segmenter.segment(SAMPLE)
    return folder


@pytest.mark.parametrize("way", COMMANDS)
def test_batch(timed, heads, tmp_path, way):
    job = f"segment a folder of {SCANS} heads"
    command = ["sh", "-ec", COMMANDS[way], sys.executable, heads, tmp_path]
    timed(job, way, lambda: subprocess.run(command, check=True, cwd=ROOT, capture_output=True))
    assert len(list(tmp_path.glob("*.nii.gz"))) == SCANS
