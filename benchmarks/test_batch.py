"""`slabseg batch` against a shell loop over `slabseg segment`. The target is 1.5 times as fast."""

import shutil
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path

import pytest

from runtime import Segmenter, read_scan
from runtime.sample import SAMPLE
from tests.archives import assert_mask_of, batch, numbered_scan, save_nifti, save_threshold_model, table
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
    folders = []

    def run():
        folders.append(Path(tempfile.mkdtemp(dir=tmp_path)))  # In a used folder, a batch would have nothing to do.
        command = ["sh", "-ec", COMMANDS[way], sys.executable, heads, folders[-1]]
        subprocess.run(command, check=True, cwd=ROOT, capture_output=True)

    timed(job, way, run)
    masks = [read_scan(path) for path in folders[-1].glob("*.nii.gz")]
    assert [1200 < mask.voxels.sum() * mask.voxel_ml < 2100 for mask in masks] == [True] * SCANS


@pytest.mark.parametrize("count", [500, 2000])
def test_many_scans_in_one_zip(timed, tmp_path, count):
    """The scans are tiny, so this is the batch's own cost. Four times the scans should take four times as long."""
    scan = save_nifti(numbered_scan(0), tmp_path / "scan.nii")
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "in" / "all.zip", "w") as archive:
        for number in range(count):
            archive.write(scan, f"{number}.nii")
    model, folders = save_threshold_model(tmp_path / "bright.slabseg"), []

    def run():
        folders.append(tmp_path / f"out-{len(folders)}")
        assert batch(tmp_path / "in", model, folders[-1]) == 0

    timed(f"segment {count:,} tiny scans in one zip", "slabseg batch", run)
    assert [row["status"] for row in table(folders[-1])] == ["done"] * count
    assert_mask_of(numbered_scan(0), table(folders[-1])[-1], folders[-1])
