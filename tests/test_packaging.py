"""The package as users install it: away from the checkout, with no torch, and run with no network."""

import shutil
import sys

import pytest

from runtime import read_scan
from tests.processes import ROOT, offline, run

pytestmark = pytest.mark.installs


def succeed(*command, **options):
    done = run(*command, timeout=900, PYTHONPATH=None, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def workspace(tmp_path_factory):
    """Holds `source`, a git repository of the working tree, and `env`, an environment with just pip."""
    folder = tmp_path_factory.mktemp("packaging")
    shutil.copytree(
        ROOT, folder / "source", ignore=shutil.ignore_patterns(".*", "__pycache__", "build", "*.egg-info", "runs")
    )
    for step in ("init", "add .", "-c user.name=test -c user.email=test@example.org commit -m test"):
        succeed("git", *step.split(), cwd=folder / "source")
    succeed(sys.executable, "-m", "venv", folder / "env")
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_demo_runs_offline_without_torch(workspace, origin, tmp_path):
    pip, source = workspace / "env/bin/pip", workspace / "source"
    if origin == "wheel":
        succeed(pip, "wheel", "--no-deps", "-w", workspace, source)
    succeed(pip, "uninstall", "-y", "slabseg")
    succeed(
        pip, "install", "--no-compile", next(workspace.glob("*.whl")) if origin == "wheel" else f"git+{source.as_uri()}"
    )
    installed = succeed(pip, "list").lower()
    assert "torch" not in installed and "onnxruntime" not in installed

    succeed(*offline(), workspace / "env/bin/slabseg", "demo", cwd=tmp_path)
    mask = read_scan(tmp_path / "demo-mask.nii.gz")
    assert 1700 < mask.voxels.sum() * mask.voxel_ml < 2000 and (tmp_path / "demo-preview.png").exists()
    assert list(workspace.glob("env/lib/*/site-packages/runtime/py.typed"))
