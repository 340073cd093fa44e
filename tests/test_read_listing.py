"""The description of a source's volumes, and `slabseg series`."""

import json
import re
import shutil

import numpy as np
import pytest

from runtime import Scan, read_scan
from runtime.cli import main
from runtime.readers import list_volumes
from runtime.readers.dicom.instances import Instance
from tests.archives import save_threshold_model
from tests.dicom_series import assert_same_scan, noise_scan, save_series, series_of
from tests.processes import ROOT
from tests.test_read_volumes import SCAN, save_nifti

AXIAL = Scan(noise_scan().voxels, np.diag([0.5, 0.9, 2.5, 1]))
SAGITTAL = Scan(noise_scan((3, 4, 5)).voxels, [[0, 0, -8, 0], [1, 0, 0, 0], [0, -2, 0, 0], [0, 0, 0, 1]])
IDENTIFYING = "Quill|MRN-77120|19510203|1.2.99"


@pytest.fixture
def export(tmp_path):
    study = {"StudyInstanceUID": "1.2.99", "SpecificCharacterSet": "ISO_IR 192"}
    save_series(series_of(AXIAL, **study, SeriesDescription="Leber ven\u00f6s", SliceThickness=3), tmp_path, "A")
    scout = {"SeriesDescription": "Survey\x1b[2J", "ImageType": ["DERIVED", "SECONDARY"], "Modality": "MR"}
    save_series(series_of(SAGITTAL, **study, **scout, SeriesNumber=10), tmp_path, "B")
    return tmp_path


def test_volumes_are_described_from_their_headers(export, monkeypatch):
    with monkeypatch.context() as patch:
        patch.delattr(Instance, "pixel_data")
        liver, scout = list_volumes(export)
    assert (liver.modality, liver.series_number, liver.description) == ("CT", 2, "Leber ven\u00f6s")
    assert (liver.size, liver.slice_count, liver.spacing, liver.slice_thickness) == ((11, 9, 6), 6, (0.5, 0.9, 2.5), 3)
    assert (liver.orientation, liver.is_scout, liver.is_derived, liver.problem) == ("axial", False, False, None)
    assert (scout.orientation, scout.is_scout, scout.is_derived, scout.slice_thickness) == (
        "sagittal",
        True,
        True,
        None,
    )
    assert (liver.identifiers.patient_id, liver.identifiers.study_uid) == ("MRN-77120", "1.2.99")
    assert not re.search(IDENTIFYING, f"{liver} {liver.identifiers}")
    assert_same_scan(read_scan(export, series=scout.key), SAGITTAL)


def test_a_damaged_volume_is_listed_with_its_problem(export):
    (export / "A3.dcm").write_bytes(b"")
    assert [volume.problem and "A3.dcm" in volume.problem for volume in list_volumes(export)] == [True, None]


def test_volume_files_are_chosen_by_their_names(tmp_path):
    save_nifti(tmp_path / "a.nii")
    cut = save_nifti(tmp_path / "b.nii")
    cut.write_bytes(cut.read_bytes()[:400])
    [alone] = list_volumes(cut)
    assert (alone.key, alone.format, alone.size) == (None, "NIfTI", (11, 9, 6))
    assert alone.spacing == pytest.approx(SCAN.spacing)
    assert [volume.key for volume in list_volumes(tmp_path)] == ["a.nii", "b.nii"]
    assert_same_scan(read_scan(tmp_path, series="a.nii"), SCAN)


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_the_command_names_the_patient_only_on_request(export, capsys, options):
    assert main(["series", str(export), *options]) == 0
    printed = capsys.readouterr().out
    assert all(volume.key in printed for volume in list_volumes(export))
    assert "\x1b" not in printed and not re.search(IDENTIFYING, printed)
    assert main(["series", str(export), "--identifiers", *options]) == 0
    assert "Quill^Ottoline" in capsys.readouterr().out


def test_the_commands_json_and_its_refusal(export, capsys):
    main(["series", str(export), "--json"])
    liver, _ = json.loads(capsys.readouterr().out)["volumes"]
    assert (liver["description"], liver["slice_count"], liver["spacing"]) == ("Leber ven\u00f6s", 6, [0.5, 0.9, 2.5])
    assert all(f"`{field}`" in (ROOT / "docs/inputs.md").read_text(encoding="utf-8") for field in liver)
    assert main(["series", str(export / "absent")]) == 3
    assert "does not exist" in capsys.readouterr().err


def test_a_listed_key_is_segmented_as_the_manual_shows(export, tmp_path_factory, capsys):
    folder = tmp_path_factory.mktemp("out")
    archive, model = shutil.make_archive(folder / "export", "zip", export), save_threshold_model(folder / "a.slabseg")
    assert main(["series", archive]) == 0
    key = capsys.readouterr().out.splitlines()[1].split()[0]
    assert main(["segment", archive, "--series", key, "--model", str(model), "-o", str(folder / "mask.nii.gz")]) == 0
    assert np.array_equal(read_scan(folder / "mask.nii.gz").affine.round(4), AXIAL.affine)


def test_every_code_is_documented():
    sources = [*(ROOT / "runtime/readers").rglob("*.py"), *(ROOT / "runtime/scan").glob("*.py")]
    used = {code for path in sources for code in re.findall(r'Caveat\(\s*"(\w+)"', path.read_text(encoding="utf-8"))}
    page = (ROOT / "docs/inputs.md").read_text(encoding="utf-8")
    assert len(used) > 5 and all(f"| `{code}` |" in page for code in used)
