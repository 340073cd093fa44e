"""What goes wrong only on Windows. `.ci/windows` runs these under Wine; the batch's are in test_batch_windows.py."""

import json
import subprocess
import sys
import zipfile

import numpy as np
import pydicom
import pytest

from runtime import OutputError, ScanError, Segmenter, read_scan
from runtime.cli import main
from runtime.sample import SAMPLE
from runtime.support.long_paths import unlimited
from tests.archives import assert_mask_of, batch, numbered_scan, save_nifti, save_threshold_model, table
from tests.dicom_series import assert_same_scan, save_series, series_of
from tests.processes import process_options
from tests.test_read_safety import KINDS, save_sample

pytestmark = pytest.mark.skipif(sys.platform != "win32", reason="for Windows, or Wine: see .ci/windows")

SCAN = numbered_scan(0)
BRAIN_ML = 1972
OUTPUTS = {
    "mask": "a.nii.gz",
    "dicom_seg": "seg.dcm",
    "rtstruct": "rt.dcm",
    "preview": "a.png",
    "mesh": "a.stl",
    "report": "a.json",
}
# Wine takes a path of any length, so this stands in for Windows' refusal. It sees no call that only asks about a file.
LIMIT_PATHS = r"""
def limit(event, arguments):
    if event in ("open", "os.scandir", "os.listdir", "os.rename", "os.remove"):
        for path in map(str, arguments[:2]):
            if len(path) >= 260 and not path.startswith("\\\\?\\"):
                raise FileNotFoundError(2, "The system cannot find the path specified", path)
sys.addaudithook(limit)
"""
# The console's own event, sent at a chosen moment. It reaches every process on the console, so this one has its own.
PRESS_CTRL_C = """
import ctypes, time
def press(event, arguments):
    if event == {event!r} and {mark!r} in str(arguments[0]) and not pressed:
        pressed.append(True)
        ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)
        for _ in range(200):
            time.sleep(0.1)
pressed = []
ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
sys.addaudithook(press)
"""


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_threshold_model(tmp_path_factory.mktemp("model") / "bright.slabseg")


@pytest.fixture(scope="module")
def result(model):
    with Segmenter(model) as segmenter:
        return segmenter.segment(series_of(SCAN))


def command(*arguments, before="", **environment):
    """The real command, on a hidden console of its own, after the Python source `before`."""
    script = f"import sys\n{before}\nfrom runtime.__main__ import console\nconsole()"
    options = process_options(sys.executable, "-c", script, *arguments, **environment)
    return subprocess.run(
        **options, encoding="cp1252", capture_output=True, timeout=200, creationflags=subprocess.CREATE_NO_WINDOW
    )


def test_a_shipped_model_finds_the_brain_that_it_does_on_linux(tmp_path, capsys):
    assert main(["segment", str(SAMPLE), "--model", "brain", "-o", str(tmp_path / "brain.nii.gz"), "--json"]) == 0
    mask = read_scan(tmp_path / "brain.nii.gz")
    assert mask.voxels.sum() * mask.voxel_ml == pytest.approx(BRAIN_ML, rel=0.01)
    assert json.loads(capsys.readouterr().out)["labels"]["brain"]


@pytest.mark.parametrize("kind", OUTPUTS)
def test_a_file_that_a_viewer_holds_is_kept_and_named(result, tmp_path, kind):
    path = tmp_path / OUTPUTS[kind]
    path.write_bytes(b"in use")
    with path.open("rb"), pytest.raises(OutputError, match=f"{path.name}: it is open in another program"):
        result.save_as(kind, path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == b"in use"
    result.save_as(kind, path)
    assert path.stat().st_size > 100


@pytest.mark.parametrize("kind", KINDS)
def test_reading_shares_a_viewers_file_and_holds_none_afterwards(tmp_path, kind):
    path, spacing = save_sample(kind, tmp_path), (1, 1, 1) if kind == "png" else None
    with path.open("r+b") as viewer:
        scan = read_scan(tmp_path, spacing=spacing)
        viewer.truncate(path.stat().st_size // 2)
    with pytest.raises(ScanError) as kept_by_the_host:
        read_scan(tmp_path, spacing=spacing)
    for file in scan.files:
        file.unlink()
    assert kept_by_the_host.value and scan.voxels.any()


def test_an_input_is_not_replaced_under_another_spelling(model, tmp_path):
    path = save_nifti(SCAN, tmp_path / "ct.nii")
    before = path.read_bytes()
    for spelling in (tmp_path / "CT.NII", unlimited(path)):
        assert main(["segment", str(path), "--model", str(model), "-o", str(spelling)]) == OutputError.exit_status
    assert path.read_bytes() == before


def test_two_outputs_that_differ_only_by_case_are_refused(model, tmp_path):
    save_series(series_of(SCAN), tmp_path / "in")
    outputs = ["--dicom-seg", str(tmp_path / "a.dcm"), "--rtstruct", str(tmp_path / "A.dcm")]
    assert main(["segment", str(tmp_path / "in"), "--model", str(model), *outputs]) == OutputError.exit_status


def test_a_zips_names_that_differ_only_by_case_stay_apart(model, tmp_path):
    (tmp_path / "in").mkdir()
    with zipfile.ZipFile(tmp_path / "slices.zip", "w") as archive:
        for index, path in enumerate(save_series(series_of(SCAN), tmp_path / "slices")):
            archive.write(path, f"{'im' if index % 2 else 'IM'}{index // 2}")
    assert_same_scan(read_scan(tmp_path / "slices.zip"), SCAN)

    with zipfile.ZipFile(tmp_path / "in" / "scans.zip", "w") as archive:
        for number, name in enumerate(("CT.nii", "ct.nii")):
            archive.write(save_nifti(numbered_scan(number), tmp_path / "scan.nii"), name)
    assert batch(tmp_path / "in", model, tmp_path / "out") == 0
    for number, row in zip(range(2), table(tmp_path / "out"), strict=True):
        assert_mask_of(numbered_scan(number), row, tmp_path / "out")


def test_long_paths_in_any_script_on_a_cp1252_console(model, tmp_path):
    deep = tmp_path.joinpath(*["Gr\u00f6\u00dfe \u809d " + "1.2.840" * 8] * 5)
    save_series(series_of(SCAN, SpecificCharacterSet="ISO_IR 192", SeriesDescription="\u809d"), unlimited(deep / "in"))
    listed = command("series", tmp_path, before=LIMIT_PATHS)
    assert (listed.returncode, listed.stderr) == (0, "") and "\\u809d" in listed.stdout

    outputs = ("-o", deep / "\u809d.nrrd", "--dicom-seg", deep / "seg.dcm")
    done = command("segment", deep / "in", "--model", model, *outputs, before=LIMIT_PATHS)
    assert done.returncode == 0, done.stderr
    assert "Gr\u00f6\u00dfe \\u809d" in done.stdout and "\\\\?\\" not in done.stdout
    np.testing.assert_array_equal(read_scan(deep / "\u809d.nrrd").voxels, SCAN.voxels > 50)
    assert pydicom.dcmread(unlimited(deep / "seg.dcm")).Modality == "SEG"


@pytest.mark.parametrize(("event", "mark"), [("import", "numpy"), ("os.rename", ".partial")], ids=["start", "write"])
def test_ctrl_c_is_quiet_and_leaves_nothing(model, tmp_path, event, mark):
    scan, mask = save_nifti(SCAN, tmp_path / "ct.nii"), tmp_path / "mask.nii"
    mask.write_bytes(b"earlier")
    done = command("segment", scan, "--model", model, "-o", mask, before=PRESS_CTRL_C.format(event=event, mark=mark))
    assert (done.returncode, done.stderr) == (130, "")
    assert set(tmp_path.iterdir()) == {scan, mask} and mask.read_bytes() == b"earlier"
