"""A batch loses nothing that a user has."""

import hashlib
import json
import shutil
from dataclasses import replace

import numpy as np
import pytest
import SimpleITK

from runtime import OutputError, Result, Segmenter, read_scan
from runtime.batch import worker
from runtime.support import software
from tests.archives import (
    assert_mask_of,
    batch,
    correct,
    numbered_scan,
    outputs,
    save_nifti,
    save_threshold_model,
    statuses,
    table,
)
from tests.dicom_series import noise_scan, save_series, series_of
from tests.released.batch import unpack_batch


@pytest.fixture
def places(tmp_path):
    for number in range(2):
        save_nifti(numbered_scan(number), tmp_path / "scans" / f"{number}.nii")
    return tmp_path / "scans", save_threshold_model(tmp_path / "bright.slabseg"), tmp_path / "out"


@pytest.fixture
def released(tmp_path):
    folder = unpack_batch(tmp_path.resolve())
    return folder / "scans", folder / "threshold.slabseg", folder / "masks"


def forbid_the_network(monkeypatch):
    monkeypatch.setattr(Segmenter, "segment", lambda *_, **__: pytest.fail("the network ran"))


def report_of(row, out):
    return json.loads((out / row["mask"].replace(".nii.gz", ".json")).read_text())


@pytest.mark.parametrize("folder", ["places", "released"])
def test_a_corrected_mask_is_kept_marked_and_measured(folder, request, monkeypatch):
    scans, model, out = request.getfixturevalue(folder)
    if folder == "places":
        assert batch(scans, model, out, "--also", "report") == 0
    mask = out / table(out)[0]["mask"]
    millilitres, before = correct(mask), outputs(out)
    forbid_the_network(monkeypatch)
    assert batch(scans, model, out) == 0
    row = table(out)[0]
    assert (row["status"], row["codes"], row["mask"], float(row["bright_ml"])) == (
        "edited",
        "edited",
        mask.name,
        millilitres,
    )
    assert report_of(row, out)["labels"]["bright"]["volume_ml"] == pytest.approx(millilitres, abs=1e-3)
    after = outputs(out)
    assert [name for name in before if before[name] != after[name]] == [mask.name.replace(".nii.gz", ".json")]
    monkeypatch.setattr(worker, "read_found", None)
    assert batch(scans, model, out) == 0
    assert table(out)[0] == row
    assert outputs(out) == after


def test_a_correction_outlasts_a_new_precision_and_a_changed_scan(places):
    scans, _, out = places
    assert batch(*places) == 0
    mask = out / table(out)[0]["mask"]
    correct(mask)
    corrected = mask.read_bytes()
    save_nifti(numbered_scan(0), scans / "0.nii")
    assert batch(*places, "--precision", "fp32", "--also", "probabilities") == 0
    assert table(out)[0]["codes"] == "edited scan_changed no_probabilities"
    save_nifti(numbered_scan(5), scans / "0.nii")
    assert batch(*places) == 1
    assert "does not lie on the scan's grid" in table(out)[0]["error"]
    assert mask.read_bytes() == corrected
    mask.unlink()
    assert batch(*places) == 0
    assert_mask_of(numbered_scan(5), table(out)[0], out)


@pytest.mark.parametrize("fault", ["junk", "other label", "shifted"])
def test_a_changed_mask_that_cannot_be_used_is_kept_and_named(places, fault):
    out, scan = places[2], numbered_scan(0)
    assert batch(*places) == 0
    mask = out / table(out)[0]["mask"]
    if fault == "junk":
        mask.write_bytes(b"junk")
    elif fault == "other label":
        save_nifti(scan, mask)
    else:
        save_nifti(replace(scan, voxels=scan.voxels // 100, affine=scan.affine + np.eye(4, k=3)), mask)
    before = outputs(out)
    assert batch(*places) == 1
    assert (table(out)[0]["status"], table(out)[0]["bright_ml"]) == ("failed", "")
    assert mask.name in table(out)[0]["error"]
    assert outputs(out) == before


def test_a_mask_that_is_corrected_while_its_scan_runs_again_is_kept(places, monkeypatch):
    scans, _, out = places
    assert batch(*places) == 0
    mask, read, left = out / table(out)[0]["mask"], worker.read_found, []
    save_nifti(numbered_scan(0), scans / "0.nii")
    monkeypatch.setattr(worker, "read_found", lambda *arguments: left.append(correct(mask)) or read(*arguments))
    assert batch(*places) == 1
    monkeypatch.undo()
    assert batch(*places) == 0
    assert (table(out)[0]["status"], [float(table(out)[0]["bright_ml"])]) == ("edited", left)


def test_more_kinds_come_from_the_mask_and_disturb_nothing(places, monkeypatch):
    out = places[2]
    assert batch(*places, "--also", "mesh") == 0
    before, rows = outputs(out), table(out)
    forbid_the_network(monkeypatch)
    assert batch(*places, "--also", "preview", "report", "dicom-seg") == 0
    assert before.items() < outputs(out).items()
    assert len(outputs(out)) == 8
    assert [row["codes"] for row in table(out)] == ["needs_dicom"] * 2
    assert [row | {"codes": "", "warnings": ""} for row in table(out)] == rows
    assert report_of(rows[0], out)["labels"]["bright"]["volume_ml"] == pytest.approx(
        float(rows[0]["bright_ml"]), abs=1e-3
    )


def test_a_new_mask_renews_the_other_kinds_but_not_those_that_were_changed(places):
    scans, _, out = places
    assert batch(*places, "--also", "mesh", "report") == 0
    mesh = next(out.glob("0*.stl"))
    mesh.write_bytes(b"smoothed for printing")
    save_nifti(numbered_scan(7), scans / "0.nii")
    assert batch(*places) == 0
    assert mesh.read_bytes() == b"smoothed for printing"
    assert report_of(table(out)[0], out)["scan"]["size"][0] == 17
    assert table(out)[0]["codes"] == "output_kept outdated"


@pytest.mark.parametrize(("failing", "status"), [("mask", "failed"), ("report", "done")])
def test_nothing_goes_before_its_replacement_is_whole(places, monkeypatch, failing, status):
    scans, _, out = places
    assert batch(*places, "--also", "report") == 0
    before, save = outputs(out), Result.save_as
    save_nifti(numbered_scan(7), scans / "0.nii")

    def save_or_fail(result, kind, path):
        if kind == failing:
            path.write_bytes(b"half")
            raise OutputError("the disk is full")
        save(result, kind, path)

    monkeypatch.setattr(Result, "save_as", save_or_fail)
    assert batch(*places) == 1
    row, after = table(out)[0], outputs(out)
    assert (row["status"], row["codes"]) == (status, "outdated")
    assert "the disk is full" in row["error"]
    assert {name for name in before if before[name] != after[name]} == {row["mask"]} - {""}
    monkeypatch.undo()
    assert batch(*places) == 0
    assert report_of(table(out)[0], out)["scan"]["size"][0] == 17


@pytest.mark.parametrize(
    "names",
    [("Dataset001_Liver", "Dataset001_LiverTumour"), ("liver", "liver"), ("Liver", "liver"), ("肝" * 60, "肝" * 61)],
)
def test_two_models_share_a_folder_and_its_table(places, names):
    scans, model, out = places
    assert batch(scans, save_threshold_model(model, name=names[0]), out) == 0
    first, rows = model.read_bytes(), table(out)
    assert batch(scans, save_threshold_model(model, level=2, name=names[1]), out) == 0
    assert table(out)[:2] == rows
    assert [(row["model"], row["bright_ml"], row["codes"]) for row in table(out)[2:]] == [(names[1], "", "absent")] * 2
    before = outputs(out)
    assert len({name.casefold() for name in before}) == 4
    model.write_bytes(first)
    assert batch(scans, model, out) == 0
    assert outputs(out) == before
    assert table(out)[2:] == rows


def test_a_foreign_or_annotated_table_stays(places, capsys):
    out = places[2]
    out.mkdir()
    (out / "volumes.csv").write_text("mine")
    assert batch(*places) == batch(*places) == 0
    with (out / "volumes-2.csv").open("a") as file:
        file.write("a note")
    annotated = (out / "volumes-2.csv").read_bytes()
    assert batch(*places) == 0
    assert ((out / "volumes.csv").read_text(), (out / "volumes-2.csv").read_bytes()) == ("mine", annotated)
    assert len(table(out, "volumes-3.csv")) == 2
    assert "volumes-3.csv" in capsys.readouterr().out.splitlines()[-1]


def test_a_scan_that_has_gone_keeps_its_row_only_if_it_has_files(places):
    scans, _, out = places
    (scans / "junk.nii").write_text("junk")
    assert batch(*places) == 1
    (scans / "junk.nii").unlink()
    (scans / "0.nii").unlink()
    assert batch(*places) == 0
    assert [(row["scan"], row["codes"]) for row in table(out)] == [("0.nii", "not_found"), ("1.nii", "")]
    assert_mask_of(numbered_scan(0), table(out)[0], out)


def test_without_its_journal_a_folder_is_redone_beside_what_it_holds(places):
    out = places[2]
    assert batch(*places) == 0
    correct(out / table(out)[0]["mask"])
    before = outputs(out)
    shutil.rmtree(out / ".slabseg-batch")
    assert batch(*places) == 0
    assert before.items() < outputs(out).items()
    assert_mask_of(numbered_scan(0), table(out, "volumes-2.csv")[0], out)


def test_a_copy_of_the_folder_resumes_with_nothing_redone(places, monkeypatch):
    scans, model, out = places
    assert batch(*places, "--also", "report") == 0
    copy = shutil.copytree(out, out.with_name("copy"), copy_function=shutil.copyfile)
    monkeypatch.setattr(worker, "read_found", None)
    assert batch(scans, model, copy, "--also", "report") == 0
    assert table(copy) == table(out)


def test_the_table_says_what_made_each_mask_and_fp32_is_honoured(places, monkeypatch):
    _, model, out = places
    segment, asked, start = Segmenter.segment, [], Segmenter.__init__

    def in_bf16(*arguments, **options):
        result = segment(*arguments, **options)
        return replace(result, models=(result.models[0]._replace(precision="bf16"),))

    monkeypatch.setattr(Segmenter, "segment", in_bf16)
    assert batch(*places, "--backend", "openvino") == 0
    columns = ("model", "model_sha256", "version", "backend", "device", "precision")
    made = ["bright", hashlib.sha256(model.read_bytes()).hexdigest(), software.VERSION, "openvino", "cpu", "bf16"]
    assert [table(out)[0][column] for column in columns] == made
    monkeypatch.undo()
    monkeypatch.setattr(Segmenter, "__init__", lambda *a, **o: asked.append(o["precision"]) or start(*a, **o))
    assert batch(*places, "--precision", "fp32") == batch(*places, "--precision", "fp32") == batch(*places) == 0
    assert asked == ["fp32"]
    assert [row["precision"] for row in table(out)] == ["fp32"] * 2


def test_a_released_folder_gains_kinds_and_columns_without_the_network(released, monkeypatch):
    out, before = released[2], outputs(released[2])
    forbid_the_network(monkeypatch)
    assert batch(*released, "--also", "dicom-seg") == 0
    assert [name[-8:] for name in outputs(out).keys() - before.keys()] == [".seg.dcm"]
    assert before.items() < outputs(out).items()
    assert [(row["version"], row["spacing_z_mm"], bool(row["patient"])) for row in table(out)] == [
        ("0.1.0", "2.5", False),
        ("0.1.0", "2.5", True),
    ]


def test_a_released_folder_keeps_its_masks_and_rows_when_the_model_has_changed(released):
    scans, model, out = released
    rows, first = table(out), model.read_bytes()
    millilitres, before = correct(out / rows[1]["mask"]), outputs(out)
    assert batch(scans, save_threshold_model(model, level=0.4), out) == batch(scans, model, out) == 0
    assert before.items() < outputs(out).items()
    old, corrected, *new = table(out)
    assert [old[column] for column in ("mask", "bright_ml", "codes")] == [rows[0]["mask"], "0.089", "superseded"]
    assert (corrected["mask"], corrected["status"], float(corrected["bright_ml"])) == (
        rows[1]["mask"],
        "edited",
        millilitres,
    )
    for number, row in enumerate(new):
        assert_mask_of(numbered_scan(number), row, out)
        assert row["mask"] not in before
    model.write_bytes(first)
    assert batch(scans, model, out) == 0
    assert [(row["mask"], row["codes"]) for row in table(out)[2:]] == [
        (rows[0]["mask"], ""),
        (rows[1]["mask"], "edited"),
    ]


@pytest.mark.parametrize("change", [("0.089", "0.090"), ("error", "error,notes"), (",,\r\nb", ",checked,\r\nb")])
def test_a_released_table_that_was_changed_stays(released, change):
    path = released[2] / "volumes.csv"
    path.write_bytes(changed := path.read_bytes().replace(*map(str.encode, change)))
    assert batch(*released) == 0
    assert path.read_bytes() == changed
    assert len(table(released[2], "volumes-2.csv")) == 2


def test_a_released_tables_rows_outlast_a_run_on_another_archive(released):
    scans, model, out = released
    with (out / "volumes.csv").open("ab") as file:
        file.write(b"c.nii,,failed,,,,c.nii is cut short\r\n")
    other = save_nifti(numbered_scan(3), scans.with_name("other") / "d.nii").parent
    assert batch(other, model, out) == 0
    assert statuses(out) == {"a.nii.gz": "done", "b": "done", "c.nii": "failed", "d.nii": "done"}
    assert all(read_scan(out / row["mask"]).voxels.any() for row in table(out) if row["mask"])


def test_a_mask_of_an_oblique_series_can_be_corrected_in_an_itk_editor(places):
    _, model, out = places
    scans = save_series(series_of(noise_scan()), out.with_name("oblique"))[0].parent
    assert batch(scans, model, out) == 0
    mask = out / table(out)[0]["mask"]
    image = SimpleITK.Cast(SimpleITK.ReadImage(mask), SimpleITK.sitkUInt16)
    image[:, :, 0] = 0
    SimpleITK.WriteImage(image, mask)
    assert batch(scans, model, out) == 0
    expected = (noise_scan().voxels[1:] > 50).sum() * noise_scan().voxel_ml
    assert (table(out)[0]["status"], float(table(out)[0]["bright_ml"])) == ("edited", pytest.approx(expected, abs=2e-3))
