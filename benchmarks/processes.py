"""Whole processes, with their peak memory."""

import sys

from tests.processes import run

SLABSEG = (sys.executable, "-m", "runtime")
# A child's peak starts from its parent's, so a small parent goes in between.
_LAUNCHER = """
import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss * (1 if sys.platform == "darwin" else 1024))
"""


def time_process(timed, job, contender, command, rounds=3, warm_up=1, **environment):
    def launch():
        done = run(sys.executable, "-S", "-c", _LAUNCHER, *command, timeout=900, **environment)
        assert done.returncode == 0, done.stderr
        return int(done.stdout)

    peak, row = timed(job, contender, launch, rounds=rounds, warm_up=warm_up)
    row["GB"] = round(peak / 1e9, 2)
