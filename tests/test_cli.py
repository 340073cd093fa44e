import json
import resource
import signal
import sys
from pathlib import Path

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from runtime import Segmenter, read_scan
from runtime.backends import has_nvidia_driver
from runtime.cli import main
from runtime.sample import SAMPLE
from runtime.support import software
from tests.dicom_series import save_series, series_of
from tests.models import model_bytes, tiny_model
from tests.phantoms import phantom, threshold_result
from tests.processes import run


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "m.slabseg").write_bytes(model_bytes())
    threshold_result(phantom()).save_masked("scan.nii.gz")
    return tmp_path


def test_the_demo_writes_a_brain_mask_and_a_picture(folder):
    assert main(["demo"]) == 0
    mask, head = nibabel.load("demo-mask.nii.gz"), nibabel.load(SAMPLE)
    np.testing.assert_array_equal(mask.affine, head.affine)
    assert mask.shape == head.shape and 1700 < mask.get_fdata().sum() * 0.008 < 2000
    assert Image.open("demo-preview.png").width > 600


@pytest.mark.parametrize("ending", [".nii", ".nrrd", ".mha"])
def test_the_mask_lies_on_the_inputs_grid(folder, ending):
    image = SimpleITK.GetImageFromArray(phantom().voxels)
    image.SetSpacing((0.5, 0.9, 3))
    image.SetOrigin((7, -8, 9))
    image.SetDirection(SimpleITK.VersorTransform((1, 2, 3), 2.0).GetMatrix())
    SimpleITK.WriteImage(image, f"in{ending}")
    assert main(["segment", f"in{ending}", "--model", "m.slabseg", "-o", f"out{ending}"]) == 0
    mask = SimpleITK.ReadImage(f"out{ending}")
    assert mask.IsSameImageGeometryAs(image, 1e-5, 1e-5)
    np.testing.assert_array_equal(SimpleITK.GetArrayFromImage(mask), Segmenter(tiny_model()).segment(image).mask)


def test_a_dicom_folder_gives_every_output(folder):
    save_series(series_of(phantom()), folder / "Quill")
    names = {"report": "r.json", "preview": "p.png", "mesh": "m.stl", "dicom-seg": "s.dcm", "rtstruct": "t.dcm"}
    names |= {"probabilities": "p.nii", "masked": "k.nii", "output": "o.nii"}
    assert (
        main(["segment", "Quill", "--model", "m.slabseg", "--slices", "4:9", *(f"--{k}={v}" for k, v in names.items())])
        == 0
    )
    assert all((folder / name).stat().st_size > 100 for name in names.values())
    mask, report = read_scan("o.nii").voxels, (folder / "r.json").read_text()
    assert np.flatnonzero(mask.any(axis=(1, 2))).tolist() == [4, 5, 6, 7, 8]
    np.testing.assert_array_equal(mask, read_scan("p.nii").voxels > 0.5)
    assert json.loads(report)["labels"]["a"]["voxels"] == mask.sum() and "Quill" not in report


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        ("absent.nii --model m.slabseg -o o.nii", 3, "absent.nii"),
        ("cut.nii.gz --model m.slabseg -o o.nii", 3, "cut short"),
        ("scan.nii.gz --model cut.slabseg -o o.nii", 4, "damaged"),
        ("scan.nii.gz --model kidney -o o.nii", 4, "one of brain"),
        ("scan.nii.gz --model liver -o o.nii", 3, "Hounsfield"),
        ("scan.nii.gz --model m.slabseg -o scan.nii.gz", 6, "is an input"),
        ("scan.nii.gz --model m.slabseg -o absent/o.nii", 6, "does not exist"),
        ("scan.nii.gz --model m.slabseg -o o.nii --dicom-seg s.dcm", 6, "DICOM"),
        ("scan.nii.gz --model m.slabseg -o o.nii --slices 20:99", 3, "0:23"),
        ("scan.nii.gz --model m.slabseg -o o.nii --device cuda:99", 5, "cuda"),
    ],
)
def test_a_refusal_is_one_line_and_leaves_nothing(folder, capfd, arguments, status, cause):
    (folder / "cut.nii.gz").write_bytes((folder / "scan.nii.gz").read_bytes()[:-200])
    (folder / "cut.slabseg").write_bytes(model_bytes()[:5000])
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["segment", *arguments.split()]) == status
    (line,) = capfd.readouterr().err.splitlines()
    assert cause in line and {path: path.read_bytes() for path in folder.iterdir()} == before


@pytest.mark.parametrize("killed", [False, True], ids=["a full disk", "a kill"])
def test_a_write_that_stops_halfway_leaves_the_old_file(folder, killed):
    (folder / "o.nii").write_text("the earlier mask")
    script = f"""
import resource, signal, sys
from runtime.cli import main
main(["segment", "scan.nii.gz", "--model", "m.slabseg", "-o", "warm.nii"])
signal.signal(signal.SIGXFSZ, signal.{"SIG_DFL" if killed else "SIG_IGN"})
resource.setrlimit({resource.RLIMIT_FSIZE}, (9000, 9000))
resource.setrlimit({resource.RLIMIT_CORE}, (0, 0))
sys.exit(main(["segment", "scan.nii.gz", "--model", "m.slabseg", "-o", "o.nii"]))
"""
    assert run(sys.executable, "-c", script, cwd=folder).returncode == (-signal.SIGXFSZ if killed else 6)
    assert (folder / "o.nii").read_text() == "the earlier mask"
    assert killed or not list(folder.glob(".partial*"))


def test_the_version_is_the_packages(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"slabseg {software.VERSION}\n"


@pytest.mark.parametrize(("name", "extra"), [("train", "train"), ("evaluate", "train"), ("export", "export")])
def test_a_command_that_needs_pytorch_names_its_extra_in_one_line(name, extra, tmp_path):
    script = "import sys; sys.modules['torch'] = None; from runtime.cli import main; sys.exit(main())"
    done = run(sys.executable, "-c", script, name, "--help", cwd=tmp_path)
    assert done.returncode == 1 and len(done.stderr.splitlines()) == 1 and f"[{extra}] extra" in done.stderr


def test_those_commands_run_beside_a_users_own_train_py(tmp_path):
    (tmp_path / "train.py").write_text("raise SystemExit('shadowed')")
    done = run(Path(sys.executable).with_name("slabseg"), "train", "--help", cwd=tmp_path)
    assert done.returncode == 0 and done.stdout.startswith("usage: slabseg train")


@pytest.mark.parametrize("stdout", ["ascii", "closed", "broken pipe"])
def test_outputs_are_saved_whatever_becomes_of_printing(folder, stdout):
    (folder / "m.slabseg").write_bytes(model_bytes(labels=("\u809d\u81d3",)))
    shell = {"ascii": 'exec "$@"', "closed": 'exec "$@" >&-', "broken pipe": 'set -o pipefail; "$@" | true'}[stdout]
    command = sys.executable, "-m", "runtime", "segment", "scan.nii.gz", "--model", "m.slabseg", "-o", "o.nii"
    done = run("bash", "-c", shell, "bash", *command, cwd=folder, PYTHONIOENCODING="ascii")
    assert done.returncode == 0 and read_scan("o.nii").voxels.any()


def test_a_files_name_cannot_command_the_terminal(folder, capsys):
    assert main(["segment", "\x1b[2J.nii", "--model", "m.slabseg", "--json"]) == 3
    said = capsys.readouterr()
    assert "\x1b" not in said.out + said.err and json.loads(said.out)["error"]["code"] == "scan"


@pytest.mark.parametrize("module", ["argparse", "numpy", "llvmlite"])
def test_ctrl_c_during_start_up_is_quiet(folder, module):
    script = f"""
import sys
from pathlib import Path

def interrupt(event, details):
    if event == "import" and details[0] == {module!r}:
        raise KeyboardInterrupt

sys.addaudithook(interrupt)
sys.argv[1:] = ["demo"]
from runtime.__main__ import console
console()
"""
    done = run(sys.executable, "-c", script, cwd=folder)
    assert (done.returncode, done.stderr) == (130, "")


def test_info_gives_a_reason_for_each_backend_and_a_card(capsys):
    assert main(["info"]) == main(["info", "brain"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "openvino cpu usable" in said and "not a medical device" in said
    assert has_nvidia_driver() or "tensorrt cuda not usable: no NVIDIA driver" in said
