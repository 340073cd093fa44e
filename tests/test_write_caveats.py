"""One result says the same in every output: its mask, its caveats, and its UIDs."""

import copy
import gzip
import io
import json
import pickle
import zipfile
from dataclasses import replace

import highdicom
import nibabel
import numpy as np
import pytest
from PIL import Image
from pydicom.sr.codedict import codes

from runtime import Caveat, OutputError, read_scan
from runtime.writers.kinds import KINDS
from tests.dicom_series import series_of
from tests.many_labels import labelled_result
from tests.phantoms import phantom, threshold_result
from tests.test_write_dicom import DICOM_KINDS, read_back

FORMATS = [(name, ending) for name, kind in KINDS.items() for ending in kind.endings or [None]]
REASON = Caveat("implausible_volume", "it is far too small")


@pytest.fixture(scope="module")
def result():
    return threshold_result(read_scan(series_of(phantom())), {"probabilities": True}, labels=("liver",))


def plain_bytes(result, kind, ending):
    data = result.to_bytes(kind, ending)
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return b"".join(map(archive.read, archive.namelist()))
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


@pytest.mark.parametrize(("kind", "ending"), FORMATS)
def test_an_implausible_mask_is_marked_in_every_output(result, kind, ending):
    assert REASON.code.encode() not in plain_bytes(result, kind, ending)
    marked = plain_bytes(replace(result, reasons=(REASON,), warnings=[REASON]), kind, ending)
    assert REASON.code.encode() in marked
    assert (b'"implausible": true' if kind == "report" else b"IMPLAUSIBLE") in marked


def test_the_mark_is_where_readers_look(result):
    marked = replace(result, reasons=(REASON,))
    assert nibabel.Nifti1Image.from_bytes(marked.to_bytes("mask", ".nii")).header["descrip"].item().startswith(b"IMPL")
    assert marked.to_simpleitk().GetMetaData("ITK_FileNotes").startswith("IMPLAUSIBLE")
    assert read_back(marked, "rtstruct").StructureSetLabel == "IMPLAUSIBLE"
    for kind in DICOM_KINDS:
        description = read_back(marked.with_options(series_description="x" * 64), kind).SeriesDescription
        assert description == f"IMPLAUSIBLE {'x' * 31} [implausible_volume]"
    red, green, blue = read_back(marked, "dicom_preview").pixel_array[0].T
    assert (red > 100).all() and not green.any() and not blue.any()


def test_a_partial_mask_says_so_where_a_viewer_shows_it(result):
    partial = threshold_result(result.scan, {"slices": range(8, 12)})
    seg, rtstruct, report, capture = (read_back(partial, kind) for kind in DICOM_KINDS)
    assert all("slice_range" in output.SeriesDescription for output in (seg, rtstruct, report, capture))
    assert rtstruct.StructureSetLabel == "slabseg CHECK"
    for text in (
        seg.SegmentSequence[0].SegmentDescription,
        seg.ImageComments,
        rtstruct.StructureSetDescription,
        rtstruct.StructureSetROISequence[0].ROIDescription,
        report.ContentSequence[-1].ContentSequence[0].TextValue,
        capture.ImageComments,
        Image.open(io.BytesIO(partial.to_bytes("preview"))).text["Warning"],
    ):
        assert "[slice_range] only slices 8 to 11 of 23 were segmented" in text
    assert partial.report()["caveats"][0]["code"] == "slice_range"
    assert read_back(result, "dicom_seg").SeriesDescription == "slabseg bright"


def test_a_label_is_not_blamed_for_another(result):
    mask = result.mask.copy()
    mask[0, :2, :2] = 2
    seg = read_back(labelled_result(result.scan, mask, {1: "liver", 2: "spleen", 3: "brain"}), "dicom_seg")
    assert seg.SeriesDescription == "slabseg abdomen [cut_off]"
    assert [each.get("SegmentDescription", "")[:8] for each in seg.SegmentSequence] == ["", "[cut_off", "[absent]"]


def test_the_mask_cannot_be_edited_in_place(result):
    for each in (result, result.with_options(note="a"), copy.deepcopy(result), pickle.loads(pickle.dumps(result))):
        with pytest.raises(ValueError, match="read-only"):
            each.mask[0] = 1


def test_a_corrected_mask_is_the_one_truth(result):
    assert result.mean_intensities == {"liver": 100}
    mask = result.mask.copy()
    mask[:10], mask[20, 1:3, 1:3] = 0, 1
    corrected, count = result.with_mask(mask), int(mask.sum())
    mask[:] = 0
    label, seg = json.loads(corrected.to_bytes("report"))["labels"]["liver"], read_back(corrected, "dicom_seg")
    assert nibabel.Nifti1Image.from_bytes(corrected.to_bytes("mask", ".nii")).get_fdata().sum() == count
    assert seg.pixel_array.sum() == label["voxels"] == count
    assert label["mean_intensity"] == pytest.approx(100 * (count - 4) / count)
    assert seg.SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC" and "edited" in seg.SeriesDescription


def test_uids_follow_the_content(result):
    again = threshold_result(result.scan, labels=("liver",))
    for kind in DICOM_KINDS:
        output = read_back(again, kind)
        assert result.dicom_uids(kind) == (output.SeriesInstanceUID, output.SOPInstanceUID)
        assert output.SOPInstanceUID.is_valid and output.file_meta.MediaStorageSOPInstanceUID == output.SOPInstanceUID
    different = [
        result,
        result.with_mask(np.roll(result.mask, 1, axis=2)),
        result.with_mask(np.roll(result.mask, 2, axis=2)),
        result.with_options(note="replaces the last"),
        result.with_options(series_number=5),
        replace(result, reasons=(REASON,)),
        replace(result, models=(result.models[0]._replace(sha256="cd" * 32),)),
        replace(result, scan=read_scan(series_of(phantom()))),
    ]
    uids = [uid for each in different for kind in DICOM_KINDS for uid in each.dicom_uids(kind)]
    assert len(set(uids)) == len(uids)


@pytest.mark.parametrize("kind", DICOM_KINDS)
def test_the_series_can_be_numbered_and_described(result, kind):
    chosen = result.with_options(series_number=0, series_description="KI-Leber ü").with_options(note="Replaces 9001")
    output = read_back(chosen, kind)
    assert (output.SeriesNumber, output.SeriesDescription) == (0, "KI-Leber ü")
    assert b"Replaces 9001" in chosen.to_bytes(kind)


@pytest.mark.parametrize(
    "options",
    [{"series_number": -1}, {"series_number": "3"}, {"series_description": "x" * 65}, {"label_table": "labels.csv"}],
)
def test_a_bad_option_is_refused(result, options):
    with pytest.raises(OutputError):
        result.with_options(**options)


@pytest.mark.parametrize(("modality", "unit"), [("CT", "[hnsf'U]"), ("MR", "[arb'U]"), ("PT", "[arb'U]")])
def test_highdicom_reads_the_measurements_and_finds_their_segments(result, modality, unit):
    mask = result.mask * 9
    mask[1:3, 1:3, 1:3] = 4
    names = {2: "spleen", 4: "kidney_cyst_left", 9: "kidney_right"}
    result = labelled_result(replace(result.scan, modality=modality), mask, names)
    report, seg = highdicom.sr.srread(io.BytesIO(result.to_bytes("dicom_sr"))), read_back(result, "dicom_seg")
    assert (seg.StudyInstanceUID, seg.SeriesInstanceUID, seg.SOPInstanceUID, seg.SOPClassUID) in report.get_evidence()
    cyst, kidney = report.content.get_volumetric_roi_measurement_groups()
    assert (cyst.finding_type, kidney.finding_type) == (codes.SCT.Cyst, codes.SCT.Kidney)
    for group, side, mean in ((cyst, codes.SCT.Left, 0), (kidney, codes.SCT.Right, 100)):
        (site,), (volume, intensity) = group.finding_sites, group.get_measurements()
        assert (site.value, site.laterality) == (codes.SCT.Kidney, side)
        assert volume.value == pytest.approx(result.volumes_ml[group.tracking_identifier], abs=1e-6)
        assert (volume.unit.value, intensity.value, intensity.unit.value) == ("mL", mean, unit)
        reference = group.referenced_segment
        assert reference.referenced_sop_instance_uid == seg.SOPInstanceUID
        assert (
            seg.SegmentSequence[reference.referenced_segment_numbers[0] - 1].SegmentLabel == group.tracking_identifier
        )
