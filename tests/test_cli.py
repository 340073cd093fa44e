import json
import resource
import signal
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
from PIL import Image

from runtime import Segmenter, read_scan
from runtime.backends import has_nvidia_driver
from runtime.cli import main
from runtime.sample import SAMPLE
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


def test_info_gives_a_reason_for_each_backend_and_a_card(capsys):
    assert main(["info"]) == main(["info", "brain"]) == 0
    said = " ".join(capsys.readouterr().out.split())
    assert "openvino cpu usable" in said and "not a medical device" in said
    assert has_nvidia_driver() or "tensorrt cuda not usable: no NVIDIA driver" in said
