"""SEG and RTSTRUCT, decoded here from their own geometry and laid over the files that they refer to."""

import io

import highdicom
import numpy as np
import pydicom
import pytest
from pydicom.sr.codedict import codes
from skimage.measure import grid_points_in_poly

from runtime import OutputError, Scan, read_scan
from runtime.writers import check_outputs
from tests.dicom_series import dataset_of, enhanced_of, noise_scan, save_series, series_of
from tests.many_labels import labelled_result
from tests.phantoms import phantom, threshold_result

DICOM_KINDS = ("dicom_seg", "rtstruct", "dicom_sr", "dicom_preview")
LABELS = ("liver", "vertebrae", "Läsion")
INVALID_TAGS = {
    "PatientAge": "42",
    "StudyDescription": "x" * 70,
    "PatientSex": "U",
    "StudyDate": "2020-01-31",
    "StudyTime": "12:30:00",
}
# The steps in LPS mm along a row, down a column, and from slice to slice.
GEOMETRIES = {
    "axial": [(0.5, 0, 0), (0, 0.9, 0), (0, 0, 2.5)],
    "negated_columns": [(0.5, 0, 0), (0, -0.9, 0), (0, 0, 2.5)],
    "prone": [(-0.5, 0, 0), (0, -0.9, 0), (0, 0, 2.5)],
    "sagittal": [(0, 0.5, 0), (0, 0, -0.9), (2.5, 0, 0)],
    "coronal": [(0.5, 0, 0), (0, 0, -0.9), (0, 2.5, 0)],
    "oblique": noise_scan().affine[:3, :3].T,
    "tilted": [(0.5, 0, 0), (0, 0.864, -0.252), (0, 0, 2.5)],
}


def awkward_labels():
    """Rings, a one-voxel island in a hole, the image's edges, a skipped slice and noise. No frame fills whole bytes."""
    labels = np.zeros((9, 19, 23), np.uint8)
    labels[1:4, 2:13, 3:16] = 1
    labels[2:4, 4:9, 5:10] = labels[3, 10, 12:14] = 0
    labels[2, 6, 7] = 1
    labels[3, 5:8, 6:9] = 2
    labels[0, :4, 18:] = labels[5, 15:, :6] = labels[8] = 2
    labels[6:8] = np.random.default_rng(0).choice(4, (2, 19, 23), p=(0.1, 0.6, 0.1, 0.2))
    return labels


def labelled_series(geometry="axial", **tags):
    """A series whose stored values show each pixel's label."""
    affine = np.eye(4)
    affine[:3] = np.transpose([*GEOMETRIES[geometry], (-20, 13, 105)])
    return series_of(Scan(awkward_labels().astype(np.int16), affine), **tags)


def with_mask(scan, mask, labels=LABELS):
    return labelled_result(scan, mask, dict(enumerate(labels, start=1)))


def segmented(datasets, folder):
    save_series(datasets, folder / "series")
    scan = read_scan(folder / "series")
    return with_mask(scan, scan.voxels)


def save_both(result, folder):
    result.save_dicom_seg(folder / "seg.dcm")
    result.save_rtstruct(folder / "rtstruct.dcm")
    return folder / "seg.dcm", folder / "rtstruct.dcm"


def read_back(result, kind):
    return pydicom.dcmread(io.BytesIO(result.to_bytes(kind)))


def saved(result, folder):
    return [pydicom.dcmread(path) for path in save_both(result, folder)]


def key_of(reference):
    return reference.ReferencedSOPInstanceUID, reference.get("ReferencedFrameNumber")


def assert_both_decode_to(expected, seg, rtstruct):
    """`expected` maps each source frame's UID and number to its labels, position, orientation and pixel spacing."""
    shared, found = seg.SharedFunctionalGroupsSequence[0], {key: np.zeros((seg.Rows, seg.Columns)) for key in expected}
    planes = seg.pixel_array.reshape(-1, seg.Rows, seg.Columns)
    for groups, plane in zip(seg.PerFrameFunctionalGroupsSequence, planes, strict=True):
        key = key_of(groups.DerivationImageSequence[0].SourceImageSequence[0])
        _, position, orientation, spacing = expected[key]
        np.testing.assert_allclose(groups.PlanePositionSequence[0].ImagePositionPatient, position, atol=1e-6)
        np.testing.assert_allclose(shared.PlaneOrientationSequence[0].ImageOrientationPatient, orientation, atol=1e-5)
        np.testing.assert_allclose(shared.PixelMeasuresSequence[0].PixelSpacing, spacing, atol=1e-8)
        found[key] += plane * groups.SegmentIdentificationSequence[0].ReferencedSegmentNumber

    drawn = {key: np.zeros((seg.Rows, seg.Columns)) for key in expected}
    for roi in rtstruct.ROIContourSequence:
        for contour in roi.get("ContourSequence", ()):
            key = key_of(contour.ContourImageSequence[0])
            _, position, orientation, spacing = expected[key]
            across, down = np.reshape(orientation, (2, 3))
            offsets = np.reshape(contour.ContourData, (contour.NumberOfContourPoints, 3)) - position
            np.testing.assert_allclose(offsets @ np.cross(across, down), 0, atol=1e-3)
            corners = offsets @ np.transpose([down, across]) / spacing
            drawn[key] += grid_points_in_poly(drawn[key].shape, corners) * roi.ReferencedROINumber
    for key, (labels, *_) in expected.items():
        np.testing.assert_array_equal(found[key], labels)
        np.testing.assert_array_equal(drawn[key], labels)


def on_slice(dataset, labels):
    return labels, dataset.ImagePositionPatient, dataset.ImageOrientationPatient, dataset.PixelSpacing


def by_uid(datasets, planes):
    return {(each.SOPInstanceUID, None): on_slice(each, plane) for each, plane in zip(datasets, planes, strict=True)}


@pytest.mark.parametrize("geometry", GEOMETRIES)
def test_labels_lie_on_the_source_slices(tmp_path, geometry):
    datasets = labelled_series(geometry)
    assert_both_decode_to(by_uid(datasets, awkward_labels()), *saved(segmented(datasets, tmp_path), tmp_path))


@pytest.mark.parametrize("heights", [(0, 1, 2, 3, 5, 6, 7, 8, 9), (0, 1.7, 3.4, 3.9, 6.8, 9.7, 12.6, 13.3, 15)])
def test_an_uneven_series_maps_back_to_its_own_slices(tmp_path, heights):
    datasets = labelled_series("tilted")
    for dataset, height in zip(datasets, heights, strict=True):
        dataset.ImagePositionPatient = [-20, 13, 105 + height]
    scan = read_scan(datasets)
    assert scan.header.resampled and len(scan.voxels) > len(datasets)
    nearest = np.abs(np.linspace(0, heights[-1], len(scan.voxels))[:, None] - heights).argmin(axis=1)
    seg, rtstruct = saved(with_mask(scan, awkward_labels()[nearest]), tmp_path)
    assert_both_decode_to(by_uid(datasets, awkward_labels()), seg, rtstruct)
    assert "SpacingBetweenSlices" not in seg.SharedFunctionalGroupsSequence[0].PixelMeasuresSequence[0]


def test_frames_of_an_enhanced_file_are_referred_to_by_number(tmp_path):
    datasets = labelled_series("negated_columns")
    enhanced = enhanced_of(datasets)
    seg, rtstruct = saved(segmented([enhanced], tmp_path), tmp_path)
    slices = map(on_slice, datasets, awkward_labels())
    assert_both_decode_to({(enhanced.SOPInstanceUID, n): each for n, each in enumerate(slices, 1)}, seg, rtstruct)
    assert len(seg.ReferencedSeriesSequence[0].ReferencedInstanceSequence) == 1


@pytest.mark.parametrize("case", ["dcm_ge_tilt_uneven", "dcm_philips_tilt", "dcm_sagittal_oblique_mr"])
def test_real_series(tmp_path, shared, case):
    scan = read_scan(shared / "scans" / case)
    ball = np.linalg.norm(np.indices(scan.voxels.shape[1:]) - 20, axis=0) < 9
    datasets = [frame.instance for frame in scan.header.frames]
    result = with_mask(scan, np.broadcast_to(ball, scan.voxels.shape).copy(), LABELS[:1])
    assert_both_decode_to(by_uid(datasets, [ball] * len(datasets)), *saved(result, tmp_path))


def test_an_empty_mask_still_names_its_labels(tmp_path):
    datasets = labelled_series()
    seg, rtstruct = saved(with_mask(read_scan(datasets), awkward_labels() * 0), tmp_path)
    assert_both_decode_to(by_uid(datasets, awkward_labels() * 0), seg, rtstruct)
    assert tuple(segment.SegmentLabel for segment in seg.SegmentSequence) == LABELS
    assert tuple(roi.ROIName for roi in rtstruct.StructureSetROISequence) == LABELS


def test_highdicom_reads_the_codes_the_algorithm_and_the_pixels(tmp_path):
    datasets = labelled_series("tilted")
    seg = highdicom.seg.segread(save_both(segmented(datasets, tmp_path), tmp_path)[0])
    segments = [seg.get_segment_description(number) for number in (1, 2, 3)]
    assert [each.segmented_property_type for each in segments] == [
        codes.SCT.Liver,
        codes.SCT.Vertebra,
        codes.SCT.Tissue,
    ]
    algorithm = segments[0].algorithm_identification
    assert (algorithm.name, algorithm.family) == ("slabseg abdomen", codes.DCM.ArtificialIntelligence)
    assert "ab" * 32 in algorithm[0].AlgorithmParameters
    uids = [dataset.SOPInstanceUID for dataset in datasets]
    found = seg.get_pixels_by_source_instance(uids, combine_segments=True, assert_missing_frames_are_empty=True)
    np.testing.assert_array_equal(found, awkward_labels())


@pytest.mark.parametrize(("encoding", "name"), [("ISO_IR 100", "Müller^José"), ("GB18030", "王^小东")])
def test_each_is_a_new_series_of_the_same_patient_and_study(tmp_path, encoding, name):
    datasets = labelled_series(SpecificCharacterSet=encoding, PatientName=name, AccessionNumber="A17")
    result = segmented(datasets, tmp_path)
    outputs = [read_back(result, kind) for kind in DICOM_KINDS]
    for keyword in ("PatientName", "PatientID", "AccessionNumber", "StudyInstanceUID"):
        assert [output[keyword].value for output in outputs] == [datasets[0][keyword].value] * 4
    assert [output.FrameOfReferenceUID for output in outputs[:2]] == [datasets[0].FrameOfReferenceUID] * 2
    assert len({each.SeriesInstanceUID for each in (*outputs, datasets[0])}) == 5


def test_both_get_one_frame_of_reference_where_the_source_has_none(tmp_path):
    seg, rtstruct = saved(segmented(labelled_series(FrameOfReferenceUID=""), tmp_path), tmp_path)
    assert seg.FrameOfReferenceUID.is_valid
    assert seg.FrameOfReferenceUID == rtstruct.StructureSetROISequence[0].ReferencedFrameOfReferenceUID


def test_lossy_compression_of_the_source_is_declared(tmp_path):
    datasets = labelled_series(LossyImageCompression="01", LossyImageCompressionRatio=8.5)
    seg, _ = saved(segmented(datasets, tmp_path), tmp_path)
    assert (seg.LossyImageCompression, seg.LossyImageCompressionRatio) == ("01", 8.5)


def test_source_tags_that_break_the_rules_are_copied_in_silence(tmp_path, recwarn):
    result = segmented(
        labelled_series(StudyID="S" * 20, StudyInstanceUID="1.02.anonymous", SeriesInstanceUID="1.03.x"), tmp_path
    )
    recwarn.clear()
    files = list(map(result.to_bytes, DICOM_KINDS))
    assert not recwarn.list
    assert all(b"S" * 20 in file and b"1.02.anonymous" in file for file in files)


@pytest.mark.parametrize("kind", DICOM_KINDS)
@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        (None, "not read from DICOM"),
        ({"SOPInstanceUID": ""}, "no SOPInstanceUID"),
        ({"StudyInstanceUID": ""}, "no StudyInstanceUID"),
        ({"SOPInstanceUID": "1.2.3"}, "share a SOPInstanceUID"),
    ],
)
def test_a_source_that_cannot_be_referred_to_is_refused_early_and_late(tmp_path, kind, tags, cause):
    scan = read_scan(labelled_series(**tags)) if tags else phantom()
    with pytest.raises(OutputError, match=cause):
        check_outputs(scan, {kind: tmp_path / "out.dcm"})
    with pytest.raises(OutputError, match=cause):
        getattr(threshold_result(scan), f"save_{kind}")(tmp_path / "out.dcm")
    assert not list(tmp_path.iterdir())


def test_mask_values_with_gaps_and_absent_labels(tmp_path):
    datasets, names = labelled_series(), {3: "spleen", 5: "liver", 40: "kidney_left", 200: "kidney_cyst_right"}
    result = labelled_result(read_scan(datasets), np.array([0, 5, 40, 200])[awkward_labels()], names)
    seg, rtstruct = saved(result, tmp_path)
    assert [(each.SegmentNumber, each.SegmentLabel) for each in seg.SegmentSequence] == [*enumerate(names.values(), 1)]
    assert {each.ROINumber: each.ROIName for each in rtstruct.StructureSetROISequence} == names
    assert seg.NumberOfFrames == sum(len(np.unique(plane[plane > 0])) for plane in awkward_labels())
    assert "not found" in seg.SegmentSequence[0].SegmentDescription
    uids = [dataset.SOPInstanceUID for dataset in datasets]
    found = highdicom.seg.segread(tmp_path / "seg.dcm").get_pixels_by_source_instance(
        uids, combine_segments=True, assert_missing_frames_are_empty=True
    )
    np.testing.assert_array_equal(np.array([0, *names])[found], result.mask)


@pytest.mark.parametrize("name", [b"Pr\xc3\xbcfer^Zo\xc3\xab", b"Pr\xfcfer^Zo\xeb"], ids=["utf8", "latin1"])
@pytest.mark.parametrize("declared", [None, "ISO_IR 100", "ISO_IR 192"])
@pytest.mark.parametrize("was_looked_at", [False, True])
def test_a_name_keeps_its_bytes_and_its_character_set(tmp_path, name, declared, was_looked_at):
    own = {"SpecificCharacterSet": declared} if declared else {}
    for path in save_series(labelled_series(PatientName="#" * len(name), **own), tmp_path):
        path.write_bytes(path.read_bytes().replace(b"#" * len(name), name))
    result = with_mask(read_scan(tmp_path), awkward_labels(), ("肝", "b", "c"))
    if was_looked_at:
        if declared == "ISO_IR 192" and b"\xfc" in name:
            pytest.skip("pydicom drops bytes that it cannot decode, once the host has looked at them")
        assert result.scan.header.frames[0].instance.PatientName
    for kind in DICOM_KINDS[:3]:
        output = read_back(result, kind)
        assert (output.get_item("PatientName").value, output.get("SpecificCharacterSet")) == (name, declared)
    label = read_back(result, "dicom_seg").SegmentSequence[0].SegmentLabel
    assert label == ("肝" if declared == "ISO_IR 192" else "Gan")


@pytest.mark.parametrize(
    ("declared", "name", "label", "used"),
    [
        ("ISO_IR 100", "Smith", "Läsion", "ISO_IR 100"),
        ("ISO_IR 100", "Smith", "肝臓", "ISO_IR 192"),
        (["", "ISO 2022 IR 87"], "Yamada=山田", "肝臓", ["", "ISO 2022 IR 87"]),
        ("ISO_IR 144", "Иванов", "печень", "ISO_IR 144"),
    ],
)
def test_a_label_keeps_its_letters_wherever_the_patients_name_allows(tmp_path, declared, name, label, used):
    save_series(labelled_series(SpecificCharacterSet=declared, PatientName=name), tmp_path)
    seg = read_back(with_mask(read_scan(tmp_path), awkward_labels() > 0, (label,)), "dicom_seg")
    assert (seg.SpecificCharacterSet, seg.PatientName, seg.SegmentSequence[0].SegmentLabel) == (used, name, label)


def test_a_name_that_was_never_in_a_file_is_written_as_utf8():
    seg = read_back(with_mask(read_scan(labelled_series(PatientName="王^小东")), awkward_labels()), "dicom_seg")
    assert (seg.SpecificCharacterSet, seg.PatientName) == ("ISO_IR 192", "王^小东")


def test_valid_tags_are_copied_and_invalid_ones_are_not(tmp_path):
    valid = {"PatientAge": "042Y", "PatientSex": "F", "StudyDate": "20200131", "StudyDescription": "Abdomen"}
    seg = read_back(segmented(labelled_series(**valid), tmp_path), "dicom_seg")
    assert {keyword: seg.get(keyword) for keyword in valid} == valid
    seg = read_back(segmented(labelled_series(**INVALID_TAGS), tmp_path), "dicom_seg")
    assert [seg.get(keyword) for keyword in INVALID_TAGS] == [None, None, "", "", ""]


@pytest.mark.parametrize("kind", DICOM_KINDS)
def test_de_identification_is_passed_on(tmp_path, kind):
    method = dataset_of(CodeValue="113100", CodingSchemeDesignator="DCM", CodeMeaning="Basic profile")
    datasets = labelled_series(PatientIdentityRemoved="YES", DeidentificationMethodCodeSequence=[method])
    output = read_back(segmented(datasets, tmp_path), kind)
    assert (output.PatientIdentityRemoved, *output.DeidentificationMethodCodeSequence) == ("YES", method)
    datasets = labelled_series(PatientIdentityRemoved="YES", DeidentificationMethod=["Names", "Dates"])
    assert read_back(segmented(datasets, tmp_path), kind).DeidentificationMethod == ["Names", "Dates"]
