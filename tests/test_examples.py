"""The examples, run as their readers would run them."""

import sys

from runtime import read_scan
from runtime.sample import SAMPLE
from tests.processes import ROOT, run


def segment_sample(mask, *options):
    return run(sys.executable, ROOT / "examples" / "progress_and_cancel.py", SAMPLE, mask, *options, timeout=120)


def test_progress_rises_to_the_end(tmp_path):
    done = segment_sample(tmp_path / "mask.nii")
    assert done.returncode == 0, done.stderr
    shares = [int(line[:-1]) for line in done.stdout.splitlines()[:-1]]
    assert shares == sorted(shares)
    assert shares[0] < shares[-1] == 100
    assert read_scan(tmp_path / "mask.nii").voxels.any()


def test_a_cancelled_job_leaves_no_mask(tmp_path):
    done = segment_sample(tmp_path / "mask.nii", "--seconds", 0)
    assert (done.returncode, done.stderr) == (1, "cancelled\n")
    assert not list(tmp_path.iterdir())
