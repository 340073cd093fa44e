"""The DICOM outputs, judged by dciodvfy, dcmqi, plastimatch and Orthanc."""

import json
import os
import shutil
import subprocess
import sysconfig
from dataclasses import replace
from io import BytesIO

import numpy as np
import pytest
import SimpleITK
from PIL import Image

from runtime import Caveat, read_scan
from tests.dicom_series import enhanced_of
from tests.many_labels import labelled_result
from tests.processes import need
from tests.test_write_dicom import (
    DICOM_KINDS,
    GEOMETRIES,
    INVALID_TAGS,
    LABELS,
    awkward_labels,
    labelled_series,
    save_both,
    segmented,
    with_mask,
)

# Orthanc cannot be told to listen on loopback alone. So it listens nowhere, and this calls its REST API from inside.
ORTHANC_SCRIPT = """
function Initialize()
  local answers = {}
  for path in io.lines("uploads.txt") do
    table.insert(answers, ParseJson(RestApiPost("/instances", io.open(path, "rb"):read("*a"))))
  end
  local file = io.open("answers.json", "w")
  file:write('{"uploads":', DumpJson(answers), ',"studies":', RestApiGet("/studies?expand"), "}")
  file:close()
  file = io.open("shown.png", "wb")
  file:write(RestApiGet("/instances/" .. answers[#answers]["ID"] .. "/preview"))
  file:close()
  RestApiPost("/tools/shutdown", "")
end
"""


def tool(name, package):
    """A function that runs the program and returns all that it printed."""
    program = shutil.which(
        name, path=os.pathsep.join([sysconfig.get_path("scripts"), *os.get_exec_path(), "/usr/sbin"])
    )
    need(program, f"{name}, from {package}")

    def run(*arguments, **options):
        done = subprocess.run([program, *arguments], capture_output=True, timeout=60, **options)
        printed = (done.stdout + done.stderr).decode(errors="replace")
        assert done.returncode == 0, printed
        return printed

    return run


def save_all(result, folder):
    result.save_all(outputs := {kind: folder / f"{kind}.dcm" for kind in DICOM_KINDS})
    return list(outputs.values())


def assert_valid(result, folder):
    dciodvfy = tool("dciodvfy", "Debian's dicom3tools")
    kinds = ("Segmentation", "RTStructureSet", "ComprehensiveSR", "SCImage")
    for path, kind in zip(save_all(result, folder), kinds, strict=True):
        lines = dciodvfy(path).splitlines()
        assert kind in lines
        assert [line for line in lines if "Error" in line] == []


def sided_result():
    names = {2: "spleen", 3: "kidney_left", 7: "liver", 8: "kidney_cyst_right", 9: "rib_left_1", 10: "brain"}
    return labelled_result(read_scan(labelled_series()), np.array([0, 3, 8, 9])[awkward_labels()], names)


def on_grid_of(result, path):
    """The file's voxels at the places of the mask's."""
    image = SimpleITK.ReadImage(path)
    resampled = SimpleITK.Resample(image, result.to_simpleitk(), interpolator=SimpleITK.sitkNearestNeighbor)
    return SimpleITK.GetArrayFromImage(resampled)


@pytest.mark.parametrize("geometry", ["axial", "oblique", "tilted"])
def test_dciodvfy_finds_no_error(tmp_path, geometry):
    assert_valid(segmented(labelled_series(geometry), tmp_path), tmp_path)


def test_dciodvfy_finds_no_error_for_an_anonymised_series(tmp_path):
    datasets = labelled_series(PatientIdentityRemoved="YES", DeidentificationMethod="Basic profile")
    for dataset in datasets:
        del dataset.PatientName, dataset.PatientID, dataset.PatientBirthDate, dataset.FrameOfReferenceUID
    assert not any(keyword in datasets[0] for keyword in ("StudyID", "AccessionNumber"))
    assert_valid(segmented(datasets, tmp_path), tmp_path)


def test_dciodvfy_finds_no_error_for_invalid_tags_and_an_unstated_method(tmp_path):
    assert_valid(segmented(labelled_series(PatientIdentityRemoved="YES", **INVALID_TAGS), tmp_path), tmp_path)


def test_dciodvfy_finds_no_error_for_sides_sites_and_long_remarks(tmp_path):
    reasons = tuple(Caveat(f"implausible_{number}", "it is odd " * 30) for number in range(8))
    result = replace(sided_result(), reasons=reasons).with_options(series_description="ü\\" * 32, note="a\nb\x1b")
    assert_valid(result, tmp_path)


def test_dciodvfy_finds_no_error_for_an_enhanced_file(tmp_path):
    assert_valid(segmented([enhanced_of(labelled_series())], tmp_path), tmp_path)


def test_dciodvfy_finds_no_error_for_an_empty_mask_with_an_unruly_name(tmp_path):
    assert_valid(with_mask(read_scan(labelled_series()), awkward_labels() * 0, ("a\\b\n" + "é" * 70,)), tmp_path)


@pytest.mark.parametrize("case", ["dcm_ge_tilt_uneven", "dcm_philips_cd_export", "dcm_enhanced_mr/6_1.dcm"])
def test_dciodvfy_finds_no_error_for_a_real_series(tmp_path, shared, case):
    scan = read_scan(shared / "scans" / case)
    assert_valid(with_mask(scan, scan.voxels > scan.voxels.mean(), LABELS[:1]), tmp_path)


# dcmqi decodes to a grid with square axes, which cannot hold a tilted series. highdicom reads that one.
@pytest.mark.parametrize("geometry", [geometry for geometry in GEOMETRIES if geometry != "tilted"])
def test_dcmqi_decodes_the_seg_to_the_mask(tmp_path, geometry):
    decode, result = tool("segimage2itkimage", "dcmqi from PyPI"), segmented(labelled_series(geometry), tmp_path)
    decode("--inputDICOM", save_both(result, tmp_path)[0], "--outputDirectory", tmp_path)
    np.testing.assert_array_equal(sum(on_grid_of(result, path) for path in tmp_path.glob("*.nrrd")), result.mask)


def test_dcmqi_decodes_a_seg_with_absent_labels_and_reads_its_sides(tmp_path):
    decode, result = tool("segimage2itkimage", "dcmqi from PyPI"), sided_result()
    decode("--inputDICOM", save_both(result, tmp_path)[0], "--outputDirectory", tmp_path)
    numbers = sum(on_grid_of(result, path) for path in tmp_path.glob("*.nrrd"))
    np.testing.assert_array_equal(np.array([0, *result.labels])[numbers], result.mask)
    segments = [each for file in json.loads((tmp_path / "meta.json").read_text())["segmentAttributes"] for each in file]
    (kidney,) = (each for each in segments if each["SegmentLabel"] == "kidney_left")
    assert kidney["SegmentedPropertyTypeModifierCodeSequence"]["CodeMeaning"] == "Left"
    np.testing.assert_allclose(kidney["recommendedDisplayRGBValue"], result.labels[3].colour, atol=2)


def test_dcmqi_reads_the_structured_report(tmp_path):
    read, result = tool("tid1500reader", "dcmqi from PyPI"), sided_result()
    result.save_dicom_sr(tmp_path / "sr.dcm")
    read("--inputDICOM", tmp_path / "sr.dcm", "--outputMetadata", tmp_path / "sr.json")
    groups = json.loads((tmp_path / "sr.json").read_text())["Measurements"]
    assert {group["segmentationSOPInstanceUID"] for group in groups} == {result.dicom_uids("dicom_seg").instance}
    assert [group["ReferencedSegment"] for group in groups] == [2, 4, 5]
    volumes = {group["TrackingIdentifier"]: float(group["measurementItems"][0]["value"]) for group in groups}
    assert volumes == pytest.approx({name: ml for name, ml in result.volumes_ml.items() if ml}, abs=1e-6)


@pytest.mark.parametrize("geometry", GEOMETRIES)
@pytest.mark.parametrize("options", [[], ["--xor-contours"]], ids=["or", "xor"])
def test_plastimatch_rasterises_the_rtstruct_to_the_mask(tmp_path, geometry, options):
    plastimatch, result = tool("plastimatch", "Debian's plastimatch"), segmented(labelled_series(geometry), tmp_path)
    result.save(tmp_path / "grid.mha")
    inputs = ["--input", save_both(result, tmp_path)[1], "--fixed", tmp_path / "grid.mha"]
    plastimatch("convert", *inputs, *options, "--output-labelmap", tmp_path / "labels.mha")
    np.testing.assert_array_equal(on_grid_of(result, tmp_path / "labels.mha"), result.mask)


def test_orthanc_files_all_under_the_source_study_and_a_retry_adds_nothing(tmp_path):
    orthanc, datasets = tool("Orthanc", "Debian's orthanc"), labelled_series("tilted")
    result = segmented(datasets, tmp_path)
    (tmp_path / "retry").mkdir()
    retried = save_all(with_mask(read_scan(tmp_path / "series"), result.mask.copy()), tmp_path / "retry")
    uploads = [*result.scan.files, *save_all(result, tmp_path), *retried]
    settings = {"HttpServerEnabled": False, "DicomServerEnabled": False, "LuaScripts": ["upload.lua"]}
    (tmp_path / "orthanc.json").write_text(json.dumps(settings))
    (tmp_path / "upload.lua").write_text(ORTHANC_SCRIPT)
    (tmp_path / "uploads.txt").write_text("\n".join(map(str, uploads)))

    orthanc("orthanc.json", cwd=tmp_path)

    answers = json.loads((tmp_path / "answers.json").read_text())
    (study,) = answers["studies"]
    assert study["MainDicomTags"]["StudyInstanceUID"] == datasets[0].StudyInstanceUID
    assert len(study["Series"]) == 5
    filed = [(answer["Status"], answer["ParentStudy"]) for answer in answers["uploads"]]
    assert filed == [("Success", study["ID"])] * (len(uploads) - 4) + [("AlreadyStored", study["ID"])] * 4
    shown, drawn = (
        np.array(Image.open(file)) for file in (tmp_path / "shown.png", BytesIO(result.to_bytes("preview")))
    )
    np.testing.assert_array_equal(shown, drawn)
