"""`slabseg batch --ray` on a real cluster, in a network namespace that has only loopback."""

import ast
import os
import re
import shutil
import socket
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from types import SimpleNamespace

import pytest

from runtime.batch.cluster import DIED_TWICE, RAN_TWICE, plan_shares
from runtime.batch.connection import DASHBOARD_STARTER
from runtime.batch.worker import Settings
from tests.archives import assert_mask_of, numbered_scan, save_nifti, save_threshold_model, table
from tests.processes import need, run

ISOLATED = ["unshare", "-rn", "sh", "-c", 'PATH="$PATH:/usr/sbin" ip link set lo up && exec "$@"', "sh"]
TRACED = ["strace", "-f", "--seccomp-bpf", "-qq", "-e", "trace=connect,bind", "-o"]

# It starts a cluster, and joins it from a second process whose workers are killed in the middle of two scans.
OWNER = """
import subprocess, sys
from runtime.batch.connection import connected_ray

with connected_ray("local") as ray:
    sys.exit(subprocess.run([sys.executable, *sys.argv[1:], "--ray", ray.get_runtime_context().gcs_address]).returncode)
"""
DRIVER = """
import os, signal, sys
from importlib.util import find_spec
from pathlib import Path
from runtime import cli
from runtime.batch import cluster

notes = Path(sys.argv[1])

class MortalWorker(cluster.Worker):
    def start(self):
        super().start()
        with (notes / "starts").open("a") as file:
            print(os.getpid(), file=file)
        segment = self.segmenter.segment

        def segment_or_die(scan, **options):
            name = scan.files[0].stem
            if name == "deadly" or (name == "0" and not (notes / "killed").exists()):
                if name == "0":
                    (notes / "killed").touch()
                options["progress"] = lambda _: os.kill(os.getpid(), signal.SIGKILL)
            return segment(scan, **options)

        self.segmenter.segment = segment_or_die

cluster.Worker = MortalWorker
plan = cluster.plan_shares
cluster.plan_shares = lambda *arguments: plan(*arguments)[:2]
sys.exit(cli.main(sys.argv[2:]))
"""


@pytest.fixture(scope="module")
def batch_run(tmp_path_factory):
    can_watch = shutil.which("unshare") and run(*ISOLATED, *TRACED, os.devnull, "true").returncode == 0
    need(can_watch, "`unshare -rn`, ip and strace, to keep Ray off the network and to check that it stays off")
    folder = tmp_path_factory.mktemp("ray")
    scans, out, trace = folder / "patients", folder / "out", folder / "trace"
    for number, name in enumerate([*range(8), "deadly"]):
        save_nifti(numbered_scan(number), scans / f"{name}.nii")
    (scans / "junk.nii").write_text("junk")
    batch = ["batch", scans, "--model", save_threshold_model(folder / "model.slabseg"), "-o", out, "--threads", 1]
    # Ray's sockets need a short path.
    with tempfile.TemporaryDirectory() as home:
        command = *ISOLATED, *TRACED, trace, sys.executable, "-c", OWNER, "-c", DRIVER, folder, *batch
        done = run(*command, RAY_TMPDIR=home, HOME=home, CI=None)
        logs = {path.name: path.read_bytes() for path in Path(home).glob("ray/session_2*/logs/*") if path.is_file()}
    assert (out / "volumes.csv").exists(), done.stderr
    starts = (folder / "starts").read_text().split()
    return SimpleNamespace(done=done, out=out, logs=logs, trace=trace.read_text(), starts=starts)


def test_a_dead_workers_scans_run_again(batch_run):
    rows = table(batch_run.out)
    for number in range(8):
        assert_mask_of(numbered_scan(number), rows[number], batch_run.out)
    assert (rows[0]["warnings"], rows[0]["codes"]) == (RAN_TWICE, "ran_twice")
    assert len(batch_run.starts) <= 2 + 3, "only a death starts another Segmenter"


def test_a_scan_that_kills_every_worker_is_named(batch_run):
    deadly, junk = table(batch_run.out)[8:]
    assert (deadly["status"], deadly["error"], junk["status"]) == ("failed", DIED_TWICE, "failed")
    assert f"deadly.nii: {DIED_TWICE}" in batch_run.done.stderr
    assert batch_run.done.returncode == 1
    assert len([path for path in batch_run.out.rglob("*") if path.is_file()]) == 8 + len(["table", "journal"])


def test_ray_stays_on_loopback_and_logs_no_path(batch_run):
    addresses = set(re.findall(r'connect\(.*(?:inet_addr\(|AF_INET6, )"([^"]+)"', batch_run.trace))
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
    assert "raylet.out" in batch_run.logs
    assert "dashboard.log" not in batch_run.logs
    assert not [name for name, log in batch_run.logs.items() if b"junk.nii" in log or b"deadly.nii" in log]


def test_ray_still_starts_its_dashboard_only_through_the_function_that_we_replace():
    """Read from its source, since running it unpatched would try the clouds' metadata servers."""
    folder = Path(find_spec("ray").origin).parent / "_private"
    sources = {path.name: path.read_text(encoding="utf-8") for path in folder.glob("*.py")}
    assert [name for name, source in sources.items() if '"dashboard.py"' in source] == ["services.py"]
    functions = [node for node in ast.parse(sources["services.py"]).body if isinstance(node, ast.FunctionDef)]
    starters = [function.name for function in functions if "'dashboard.py'" in ast.unparse(function)]
    assert [f"ray._private.services.{name}" for name in starters] == [DASHBOARD_STARTER]
    assert f"self._webui_url, process_info = {DASHBOARD_STARTER}(" in sources["node.py"]


def test_an_address_that_nothing_answers_is_refused_at_once(tmp_path):
    save_nifti(numbered_scan(0), tmp_path / "ct.nii")
    batch = ["batch", tmp_path, "--model", save_threshold_model(tmp_path / "model.slabseg"), "-o", tmp_path]
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        done = run(sys.executable, "-m", "runtime", *batch, "--ray", f"127.0.0.1:{deaf.getsockname()[1]}", timeout=60)
    assert done.returncode == 5
    assert done.stderr.splitlines()[-1].startswith("slabseg: error: cannot use the Ray cluster")


@pytest.mark.parametrize(
    ("options", "shares"),
    [
        ({}, [(0, 1)] * 2),
        ({"device": "cpu"}, [(8, 0), (2, 0)]),
        ({"backend": "openvino", "threads": 3}, [(3, 0), (3, 0), (2, 0)]),
    ],
)
def test_there_is_a_worker_for_each_gpu_or_share_of_cores(options, shares):
    assert plan_shares([{"CPU": 2.0}, {}, {"CPU": 8.0, "GPU": 2.0}], Settings(None, **options)) == shares
