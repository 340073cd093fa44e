"""One Segmenter through 1,200 scans, each of a shape of its own."""

import json
import sys

import pytest

from runtime.backends.instructions import has_exact_int8
from tests.processes import run

SCANS, SETTLED, MAX_GROWTH_MB = 1200, 50, 60
# In a process of its own, where no memory that other benchmarks have freed can hide the growth.
SCRIPT = f"""
import json, resource
import numpy as np
from runtime import Scan, Segmenter

random, megabytes = np.random.default_rng(0), []
with Segmenter("liver", backend="openvino") as segmenter:
    for _ in range({SCANS}):
        voxels = random.integers(-200, 200, random.integers((2, 16, 16), (17, 97, 97)), np.int16)
        scan = Scan(voxels, np.diag([3.0, 3, 9, 1]))
        result = segmenter.segment(scan, skip_empty=False, accept_implausible=True)
        assert result.mask.shape == voxels.shape
        with open("/proc/self/statm") as pages:
            megabytes.append(int(pages.read().split()[1]) * resource.getpagesize() / 1e6)
print(json.dumps([result.precision, megabytes]))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads Linux's count of resident pages")
def test_memory_stays_flat(timed):
    done, row = timed(f"{SCANS} small scans", "liver", lambda: run(sys.executable, "-c", SCRIPT, timeout=1800))
    assert done.returncode == 0, done.stderr
    precision, megabytes = json.loads(done.stdout)
    settled, highest = megabytes[SETTLED - 1], max(megabytes[SETTLED:])
    row |= {"precision": precision, f"MB after {SETTLED}": round(settled), "most MB later": round(highest)}
    assert precision == ("int8" if has_exact_int8() else "fp32") and highest - settled <= MAX_GROWTH_MB
