"""Whole processes, with their peak memory."""

import sys

from runtime.model.file import Model
from runtime.support.cpu import cpu_features
from tests.processes import run

# As on a CPU with neither bf16 nor VNNI. OpenVINO fails if only one of the two is set.
AVX2 = {"ONEDNN_MAX_CPU_ISA": "AVX2", "OV_CPU_MAX_ISA": "AVX2"}
SLABSEG = (sys.executable, "-m", "runtime")
# A child's peak starts from its parent's, so a small parent goes in between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def expected_precision(model, limited_to_avx2=False):
    """What OpenVINO must have run in, for a figure to mean what its row says."""
    if Model.load(model).int8 and "avx2" in cpu_features():
        return "int8"
    return "bf16" if "avx512bf16" in cpu_features() and not limited_to_avx2 else "fp32"


def time_process(timed, job, contender, command, rounds=3, warm_up=1, timeout=900, gpu=None, **environment):
    """Returns what the command printed last."""

    def launch():
        done = run(sys.executable, "-S", "-c", _LAUNCHER, *command, timeout=timeout, **environment)
        assert done.returncode == 0, done.stderr
        return done.stdout.splitlines()

    (*said, peak), row = timed(job, contender, launch, rounds=rounds, warm_up=warm_up, gpu=gpu)
    row["GB"] = round(int(peak) / 1e9, 2)
    return said[-1] if said else ""
