"""The systemd unit, and the container image."""

import json
import os
import shutil
import ssl
import sys

import pytest

from tests.processes import ROOT, need, run

# It runs inside the container, which has no network but loopback.
CLIENT = """
import json, os, pathlib, subprocess, sys, httpx
from runtime import read_scan
from runtime.sample import SAMPLE

def cached():
    return sorted(map(str, pathlib.Path("/var/cache/slabseg").rglob("*.*")))

before = cached()
with subprocess.Popen(sys.argv[1:], stdout=subprocess.PIPE, text=True) as service:
    try:
        url = next(line.split()[1] for line in service.stdout if line.startswith("HTTP"))
        headers = {"Authorization": "Bearer " + pathlib.Path("spool/token").read_text().strip()}
        reply = httpx.post(url + "/v1/segment?model=brain", headers=headers, content=SAMPLE.read_bytes(), timeout=200)
        mask, page = read_scan(reply.raise_for_status().content), httpx.get(url + "/page.js").status_code
    finally:
        service.terminate()
millilitres, compiled = float(mask.voxels.sum() * mask.voxel_ml), sorted({*cached()} - {*before})
print(json.dumps({"user": os.getuid(), "ml": millilitres, "page": page, "cached": len(before), "compiled": compiled}))
"""


def succeed(*command):
    done = run(*command, timeout=1800, STORAGE_DRIVER="vfs", BUILDAH_ISOLATION="chroot", PYTHONPATH=None)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def test_systemd_accepts_the_unit(tmp_path):
    need(shutil.which("systemd-analyze"), "Debian's systemd")
    unit = (ROOT / "deploy/slabseg.service").read_text()
    (tmp_path / "slabseg.service").write_text(unit.replace("/opt/slabseg/bin/slabseg", sys.executable))
    done = run("systemd-analyze", "verify", tmp_path / "slabseg.service")
    assert (done.returncode, [line for line in done.stderr.splitlines() if "slabseg" in line]) == (0, [])


@pytest.mark.skipif(not os.environ.get("SLABSEG_TEST_CONTAINER"), reason="takes minutes; set SLABSEG_TEST_CONTAINER=1")
def test_the_image_serves_offline_as_an_ordinary_user_with_warm_caches(tmp_path_factory):
    need(shutil.which("buildah") and shutil.which("debootstrap") and os.geteuid() == 0, "buildah, debootstrap and root")
    folder = tmp_path_factory.mktemp("image")
    buildah, base = ("buildah", "--root", folder / "storage", "--runroot", folder / "run"), folder / "base"
    try:
        # No registry of images is needed. The base trusts the authorities that this machine trusts.
        succeed("debootstrap", "--variant=minbase", "bookworm", base)
        shutil.copyfile(ssl.get_default_verify_paths().cafile, base / "etc/host-authorities.pem")
        (base / "etc/pip.conf").write_text("[global]\ncert = /etc/host-authorities.pem\n")
        empty = succeed(*buildah, "from", "scratch")
        succeed(*buildah, "add", empty, base, "/")
        succeed(*buildah, "commit", "--rm", empty, "base")

        options = "--build-arg", "BASE=localhost/base", "--pull-never", "--file", "deploy/Containerfile"
        succeed(*buildah, "build", *options, "--tag", "slabseg", ROOT)
        entry_point = json.loads(succeed(*buildah, "inspect", "slabseg"))["OCIv1"]["config"]["Entrypoint"]
        container = succeed(*buildah, "from", "--pull-never", "slabseg")
        without_network = "unshare", "--net", "sh", "-c", 'ip link set lo up && "$@"', "sh"
        seen = json.loads(succeed(*without_network, *buildah, "run", container, "python", "-c", CLIENT, *entry_point))
    finally:
        shutil.rmtree(folder, ignore_errors=True)
    assert (seen["user"], seen["page"], seen["compiled"]) == (10001, 200, [])
    assert seen["cached"] and 1700 < seen["ml"] < 2000
