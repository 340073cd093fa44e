"""Runs a test again inside namespaces of its own, where loopback is the only network and it may mount a disk."""

import os
import shutil
import sys

from tests.processes import need, offline, run

_INSIDE = "SLABSEG_TEST_ISOLATED"


def is_inside(request, *tools):
    """Outside, it runs the test inside and returns False. Whatever the test has started ends with its namespace."""
    if os.environ.get(_INSIDE):
        return True
    for tool in ("ip", *tools):
        need(shutil.which(tool), tool)
    namespaces = *offline(), "--mount", "--pid", "--fork", "--kill-child"
    test = sys.executable, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider", request.node.nodeid
    folder = request.getfixturevalue("tmp_path") / "inside"
    script = 'ip link set lo up && "$@"'
    done = run(*namespaces, "sh", "-c", script, "sh", *test, "--basetemp", folder, timeout=600, **{_INSIDE: 1})
    assert done.returncode == 0 and "1 passed" in done.stdout, done.stdout + done.stderr
    return False
