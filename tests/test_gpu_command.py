"""`python -m benchmarks.gpu`, rehearsed with no more packages than a bare GPU machine has."""

import json
import os
import sys

import numpy as np

from runtime import read_scan
from runtime.sample import SAMPLE
from tests.head import head_without_readers
from tests.processes import ROOT, run

MISSING = """
    SimpleITK cpuinfo highdicom imagecodecs isal monai nibabel nrrd onnxruntime openvino platformdirs pydantic pydicom
    pynetdicom pytest_benchmark tensorrt tensorrt_rtx zstandard
"""
COMMAND = (sys.executable, "-m", "benchmarks.gpu", "--figures")


def test_the_rehearsal_writes_every_figure(tmp_path):
    (tmp_path / "sitecustomize.py").write_text(f"import sys\nsys.modules.update(dict.fromkeys({MISSING.split()}))")
    figures, path = tmp_path / "figures.jsonl", os.pathsep.join(map(str, (tmp_path, ROOT)))
    done = run(*COMMAND, figures, "--rehearse", PYTHONPATH=path, SLABSEG_CACHE=None, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    rows = [json.loads(line) for line in figures.read_text().splitlines()]
    assert [*dict.fromkeys(row["step"] for row in rows)] == ["machine", "tests", "headline", "pytorch", "shipped"]
    assert {row["model"] for row in rows if row.get("unseen_seconds")} == {"brain", "liver", "spine"}
    assert all(row["rehearsal"] for row in rows) and any(row.get("busy") for row in rows)


def test_it_fails_without_a_gpu(tmp_path):
    done = run(*COMMAND, tmp_path / "figures.jsonl", CUDA_VISIBLE_DEVICES="")
    assert done.returncode == 1 and "no GPU backend ran" in done.stderr


def test_the_head_is_the_one_that_the_readers_give():
    plain, read = head_without_readers(), read_scan(SAMPLE)
    np.testing.assert_array_equal(plain.voxels, read.voxels)
    np.testing.assert_allclose(plain.affine, read.affine)
