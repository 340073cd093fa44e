"""A study over an archive: the choice of series, the table's columns, implausible masks, and the page."""

import html
import os
import re
import shlex
from dataclasses import replace
from urllib.parse import unquote

import numpy as np
import pydicom
import pytest

from runtime import Scan, read_scan
from runtime.batch import worker
from runtime.batch.columns import pseudonyms
from runtime.cli import main
from runtime.model.limits import LabelLimits, Limits
from runtime.readers.description import Identifiers
from runtime.writers.kinds import KINDS
from tests.archives import batch, correct, numbered_scan, outputs, save_nifti, save_threshold_model, statuses, table
from tests.dicom_series import save_series, series_of
from tests.phantoms import phantom
from tests.processes import ROOT

SECRETS = ("Quill", "MRN-", "19510203", "1.2.826", "1.2.3.", "ACC9", "20240506")


def limits(max_ml):
    return Limits(shell_mm=1000, removed_share=1, labels=(LabelLimits(max_ml=max_ml),))


def body(thickness=2.5, modality="CT"):
    scan = phantom((round(20 / thickness), 12, 14), (1.1, 0.9, thickness))
    return Scan(np.where(scan.voxels, 100, -1000 if modality == "CT" else 0).astype(np.int16), scan.affine)


@pytest.fixture
def model(tmp_path):
    return save_threshold_model(tmp_path / "ct.slabseg", modality="CT")


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def archive(tmp_path):
    """Two patients, the first with two studies."""
    for name, patient, study, thickness, modality, description in [
        ("a1-thick", "MRN-1", 1, 5, "CT", "Quill abdomen"),
        ("a1-thin", "MRN-1", 1, 2, "CT", "Quill abdomen"),
        ("a1-thinnest", "MRN-1", 1, 1, "CT", "Quill lung"),
        ("a2", "MRN-1", 2, 2.5, "CT", "Quill portal venous"),
        ("b-ct", "MRN-2", 3, 2.5, "CT", "Quill abdomen"),
        ("b-mr", "MRN-2", 3, 1, "MR", "Quill abdomen"),
    ]:
        tags = {"PatientID": patient, "StudyInstanceUID": f"1.2.3.{study}", "SeriesDescription": description}
        tags |= {"Modality": modality, "AccessionNumber": "ACC9", "StudyDate": "20240506"}
        save_series(series_of(body(thickness, modality), **tags), tmp_path / "archive" / name)
    return tmp_path / "archive"


def test_the_walk_through(archive, model, monkeypatch, capsys):
    text = (ROOT / "docs/batch.md").read_text(encoding="utf-8").partition("## A cohort study")[2].partition("\n## ")[0]
    listing, study, again = (shlex.split(line)[1:] for line in re.findall(r"^ *(slabseg batch .*)", text, re.MULTILINE))
    monkeypatch.chdir(archive.parent)
    monkeypatch.setattr("runtime.model.file.SHIPPED", archive.parent)
    model.rename(model.with_name("liver.slabseg"))
    out = archive.parent / study[study.index("-o") + 1]

    assert main(listing) == 0
    header, *lines = (line.split("\t") for line in capsys.readouterr().out.splitlines())
    listed = {row["scan"]: row["choice"] for row in (dict(zip(header, line, strict=True)) for line in lines)}
    assert [scan for scan, choice in listed.items() if choice == "segment"] == ["a1-thin", "a2", "b-ct"]
    assert not out.exists()

    assert main(study) == 0
    assert statuses(out) == {scan: {"skip": "skipped", "segment": "done"}[choice] for scan, choice in listed.items()}
    assert [row["codes"] for row in table(out)] == ["not_best", "", "other_description", "", "", "other_modality"]
    assert (out / "cohort.html").read_text(encoding="utf-8").count("<img") == 3

    correct(out / table(out)[1]["mask"])
    assert main(again) == 0
    assert statuses(out)["a1-thin"] == "edited"
    assert len(list(out.glob("*.seg.dcm"))) == 3


def test_the_table_joins_rows_without_identifying_anyone(archive, model, out):
    assert batch(archive, model, out, "--also", "preview", "report") == 0
    rows = table(out)
    patients, studies = ([row[column] for row in rows] for column in ("patient", "study"))
    assert list(map(patients.index, patients)) == [0, 0, 0, 0, 4, 4]
    assert list(map(studies.index, studies)) == [0, 0, 0, 3, 4, 4]
    columns = ("modality", "spacing_x_mm", "spacing_y_mm", "spacing_z_mm", "bright_mean", "bright_cut_off")
    assert [rows[1][column] for column in columns] == ["CT", "1.1", "0.9", "2.0", "100.0", "false"]
    for path in out.rglob("*.*"):
        if path.is_file():
            assert not [secret for secret in SECRETS if secret.encode() in path.read_bytes() + os.fsencode(path.name)]
    assert os.name == "nt" or (out / ".slabseg-batch/journal.sqlite").stat().st_mode & 0o077 == 0

    assert batch(archive, model, out, "--identifiers") == 0
    asked = table(out)
    assert [asked[3][column] for column in ("patient_id", "study_uid", "study_date")] == [
        "MRN-1",
        "1.2.3.2",
        "20240506",
    ]
    assert [row["patient"] for row in asked] == patients
    assert "MRN-" not in (out / "cohort.html").read_text(encoding="utf-8")
    assert batch(archive, model, out) == 0
    assert table(out) == rows

    assert batch(archive, model, out / "other", "--description", "portal") == 0
    assert not {row["patient"] for row in table(out / "other")} & set(patients)


def test_pseudonyms_join_only_what_is_known_to_be_the_same():
    def patient(**tags):
        return pseudonyms(Identifiers(**tags), b"secret")["patient"]

    assert patient() == patient(patient_name="Anonymous") == ""
    assert patient(patient_id="7", patient_name="Quill") == patient(patient_id="7", patient_name="Married")
    assert patient(patient_id="7", patient_id_issuer="A") != patient(patient_id="7", patient_id_issuer="B")
    assert patient(patient_name="Quill", patient_birth_date="19510203")


def test_a_series_that_a_later_run_leaves_out_keeps_its_row(archive, model, out):
    assert batch(archive, model, out, "--modality", "ct", "--min-thickness", "3") == 0
    assert batch(archive, model, out, "--max-thickness", "1") == 0
    assert [(row["status"], row["codes"]) for row in table(out)[:3]] == [
        ("done", "not_chosen"),
        ("skipped", "too_thick"),
        ("done", ""),
    ]


def test_each_model_takes_the_scans_of_its_modality_in_one_read(archive, model, out, monkeypatch):
    reads, read = [], worker.read_found
    monkeypatch.setattr(worker, "read_found", lambda found, *more: reads.append(found.path) or read(found, *more))
    others = []
    for name, modality, level in (("head", "MR", 0.5), ("bone", "CT", 2)):
        path = out.with_name(f"{name}.slabseg")
        others += ["--model", save_threshold_model(path, level, name=name, labels=(name,), modality=modality)]
    assert batch(archive, model, out, *others) == 0
    assert len(reads) == 6
    ct, mr = table(out)[4:]
    assert [(row["model"], bool(row["bright_ml"]), bool(row["head_ml"]), row["bone_ml"]) for row in (ct, mr)] == [
        ("bright+bone", True, False, ""),
        ("head", False, True, ""),
    ]
    assert np.unique(read_scan(out / mr["mask"]).voxels).tolist() == [0, 2]
    before = outputs(out)
    assert batch(archive, model, out, *others, "--labels", "head") == 0
    assert [row["status"] for row in table(out)[6:]] == ["skipped"] * 5 + ["done"]
    assert before.items() < outputs(out).items()
    assert len(reads) == 7


def test_a_volume_file_of_another_modality_is_skipped_and_read_once(tmp_path, out, monkeypatch):
    for modality in ("CT", "MR"):
        save_nifti(body(modality=modality), tmp_path / "in" / f"{modality}.nii")
    model = save_threshold_model(tmp_path / "mr.slabseg", modality="MR")
    assert batch(tmp_path / "in", model, out) == 0
    monkeypatch.setattr(worker, "read_found", None)
    assert batch(tmp_path / "in", model, out) == 0
    assert [(row["status"], row["codes"]) for row in table(out)] == [("skipped", "other_modality"), ("done", "")]


def test_every_kind_is_written_and_a_later_sr_refers_to_the_seg(archive, model, out):
    kinds = [name.replace("_", "-") for name in KINDS if name not in ("mask", "dicom_sr")]
    assert batch(archive / "a2", model, out, "--also", *kinds) == 0
    before = outputs(out)
    assert batch(archive / "a2", model, out, "--also", "dicom-sr") == 0
    assert before.items() < outputs(out).items()
    paths = {name: out / table(out)[0]["mask"].replace(".nii.gz", kind.usual_ending) for name, kind in KINDS.items()}
    assert sorted(path.name for path in paths.values()) == sorted(outputs(out))
    assert pydicom.dcmread(paths["dicom_seg"]).SOPInstanceUID.encode() in paths["dicom_sr"].read_bytes()
    assert batch(archive / "a2", model, out, "--also", "dicom-seg", "--series-number", "77") == 0
    assert pydicom.dcmread(paths["dicom_seg"]).SeriesNumber == 77
    assert pydicom.dcmread(paths["dicom_seg"]).SOPInstanceUID.encode() in paths["dicom_sr"].read_bytes()
    assert len(table(out)) == 1


@pytest.fixture
def doubtful(tmp_path, out):
    """Scans whose organs grow with their number. The last is too large."""
    for number in (0, 6, 20):
        save_nifti(numbered_scan(number), tmp_path / "in" / f"{number:02}.nii")
    name = "<script>alert(1)</script>"
    return tmp_path / "in", save_threshold_model(tmp_path / "m.slabseg", name=name, limits=limits(0.22)), out


def test_an_implausible_mask_gets_a_status_a_preview_and_a_report_only(doubtful, monkeypatch):
    out = doubtful[2]
    assert batch(*doubtful, "--also", "mesh") == 7
    row = table(out)[2]
    assert [row[column] for column in ("status", "mask", "bright_ml", "bright_mean")] == ["implausible", "", "", ""]
    assert (row["codes"], float(row["doubt"]) > 1) == ("implausible_volume", True)
    assert sorted(path.suffix for path in out.glob("20*")) == [".json", ".png"]
    with monkeypatch.context() as patch:
        patch.setattr(worker, "read_found", None)
        assert batch(*doubtful, "--also", "mesh") == 7

    assert batch(*doubtful, "--accept-implausible") == 0
    row = table(out)[2]
    assert (row["status"], row["codes"], float(row["bright_ml"]) > 0.22) == ("done", "implausible_volume", True)
    assert batch(*doubtful, "--also", "mesh") == 7
    assert (table(out)[2]["bright_ml"], table(out)[2]["mask"]) == ("", row["mask"])
    assert not list(out.glob("20*.stl"))

    correct(out / row["mask"])
    assert batch(*doubtful) == 0
    assert (table(out)[2]["status"], table(out)[2]["codes"]) == ("edited", "edited")


def test_a_scan_that_becomes_implausible_keeps_its_old_mask_out_of_the_table(doubtful):
    scans, _, out = doubtful
    assert batch(*doubtful) == 7
    mask = out / table(out)[0]["mask"]
    save_nifti(replace(numbered_scan(21)), scans / "00.nii")
    assert batch(*doubtful) == batch(*doubtful) == 7
    assert mask.exists()
    assert (table(out)[0]["mask"], table(out)[0]["codes"]) == ("", "implausible_volume outdated")


def test_the_page_shows_the_least_plausible_first_and_text_stays_text(doubtful):
    out = doubtful[2]
    assert batch(*doubtful, "--also", "preview") == 7
    page = (out / "cohort.html").read_text(encoding="utf-8")
    pictures = [out / unquote(html.unescape(link)) for link in re.findall(r'src="([^"]*)"', page)]
    assert [(path.name[:2], path.is_file()) for path in pictures] == [("20", True), ("06", True), ("00", True)]
    assert "<script" not in page
    assert "://" not in page
