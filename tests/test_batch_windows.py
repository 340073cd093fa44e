"""What Windows does differently. These hold everywhere; some can only go wrong there."""

import os
import sys

import pytest

from runtime.support.long_paths import unlimited
from tests.archives import assert_mask_of, batch, numbered_scan, outputs, save_nifti, save_threshold_model, table

on_windows = pytest.mark.skipif(sys.platform != "win32", reason="elsewhere an open file can be replaced")


@pytest.fixture
def places(tmp_path):
    save_nifti(numbered_scan(0), tmp_path / "scans" / "0.nii")
    return tmp_path / "scans", save_threshold_model(tmp_path / "bright.slabseg"), tmp_path / "out"


def test_a_scan_rewritten_with_its_size_and_date_is_redone(places):
    scans, _, out = places
    status, mirrored = (scans / "0.nii").stat(), numbered_scan(0)
    os.utime(scans / "0.nii", ns=(10**18, 10**18))
    assert batch(*places) == 0
    before = outputs(out)
    assert batch(*places) == 0
    assert outputs(out) == before
    mirrored.voxels[:] = mirrored.voxels[::-1].copy()
    os.utime(save_nifti(mirrored, scans / "0.nii"), ns=(10**18, 10**18))
    assert (scans / "0.nii").stat().st_size == status.st_size
    assert batch(*places) == 0
    assert_mask_of(mirrored, table(out)[0], out)


def test_long_paths_in_any_script(tmp_path, places):
    deep = tmp_path.joinpath(*["Größe 肝 " + "x" * 50] * 5)
    save_nifti(numbered_scan(1), unlimited(deep / "in" / ("肝" * 70) / "ct.nii"))
    assert batch(deep / "in", places[1], deep / "out", "--also", "preview", "probabilities") == 0
    out = unlimited(deep / "out")
    assert table(out)[0]["scan"] == "肝" * 70 + "/ct.nii"
    assert_mask_of(numbered_scan(1), table(out)[0], out)


@on_windows
def test_a_mask_that_a_viewer_holds_stays_and_is_replaced_later(places):
    scans, _, out = places
    assert batch(*places, "--also", "report") == 0
    before = outputs(out)
    save_nifti(numbered_scan(1), scans / "0.nii")
    with (out / table(out)[0]["mask"]).open("rb"):
        assert batch(*places) == 1
    assert "open in another program" in table(out)[0]["error"]
    assert outputs(out) == before
    assert batch(*places) == 0
    assert_mask_of(numbered_scan(1), table(out)[0], out)


@on_windows
def test_a_table_that_a_spreadsheet_holds_gets_a_neighbour(places):
    scans, _, out = places
    assert batch(*places) == 0
    save_nifti(numbered_scan(1), scans / "1.nii")
    with (out / "volumes.csv").open("rb"):
        assert batch(*places) == 0
    assert (len(table(out)), len(table(out, "volumes-2.csv"))) == (1, 2)


@on_windows
def test_folders_named_in_another_letter_case_are_the_same(places):
    scans, model, out = places
    assert batch(*places) == 0
    before = outputs(out)
    assert batch(scans.with_name("SCANS"), model, out.with_name("OUT")) == 0
    assert outputs(out) == before
