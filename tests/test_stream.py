import gc
import io
import tracemalloc
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import ImplausibleError, ModelError, OutputError, Scan, ScanError, SegmentationError, Segmenter, read_scan
from runtime.model.limits import LabelLimits, Limits
from runtime.model.spec import CleanUp, Normalisation
from tests.dicom_series import codes, enhanced_of, save_series, series_of
from tests.models import SENSOR, tiny_model
from tests.phantoms import slices_of


@pytest.fixture(scope="module")
def segmenter():
    model = tiny_model(SENSOR, spacing=(1.5, 1.5, None), clean_up=CleanUp(min_voxels=12))
    return Segmenter(model, backend="onnxruntime", device="cpu")


def series(count=17, slice_mm=2.0, tilt=0.0, side=20):
    """With the tiny model's 4 mm context, 2 mm slices make a stride of 2."""
    affine = np.diag([1.1, -0.9, slice_mm, 1])
    affine[1, 2], affine[:3, 3] = tilt * slice_mm, (4, 5, -60)
    return Scan(np.random.default_rng(count).integers(0, 100, (count, side, side + 3), np.int16), affine)


def assert_same_mask(found, expected):
    assert found.shape == expected.shape and np.mean(found != expected) < 5e-4


@given(st.integers(1, 14), st.sampled_from([0.9, 2.0, -2.0, 5.0]), st.sampled_from([0, 0.3]), st.data())
def test_any_order_gives_the_masks_of_a_whole_scan_run(segmenter, count, slice_mm, tilt, data):
    scan = series(count, slice_mm, tilt)
    order, pieces = data.draw(st.permutations(range(count))), slices_of(scan)
    stream = segmenter.stream(starts_at_end=order[0] in (0, count - 1) and data.draw(st.booleans()))
    emitted = [mask for z in order for mask in stream.push(pieces[z])] + stream.flush()

    assert sorted(mask.number for mask in emitted) == list(range(count))
    raw = np.zeros_like(scan.voxels)
    for number, position, mask in emitted:
        np.testing.assert_allclose(position, pieces[order[number]].affine[:3, 3])
        raw[order[number]] = mask
    assert_same_mask(raw, segmenter.segment(scan, clean_up=False).mask)
    result = stream.finish()
    assert_same_mask(result.mask, segmenter.segment(scan).mask)
    np.testing.assert_allclose(result.scan.affine, scan.affine, atol=1e-9)


def test_the_papers_preprocessing_streams_too():
    paper = Segmenter(
        tiny_model(SENSOR, plane_size=16, normalisation=Normalisation("clahe", 0, 100)), backend="onnxruntime"
    )
    stream = paper.stream()
    for piece in slices_of(series()):
        stream.push(piece)
    assert 0 < stream.finish().mask.mean() < 1
    assert_same_mask(stream.finish().mask, paper.segment(series()).mask)


@pytest.mark.parametrize("direction", [1, -1])
def test_a_mask_comes_as_soon_as_its_context_is_in(segmenter, direction):
    pieces = slices_of(series(7))[::direction]
    stream = segmenter.stream(starts_at_end=True, hold=0)
    assert [[mask.number for mask in stream.push(piece)] for piece in pieces] == [[], [], [0], [1], [2], [3], [4]]
    assert_same_mask(stream.finish().mask, segmenter.segment(series(7)).mask)
    stream = segmenter.stream(hold=0)
    assert [[mask.number for mask in stream.push(piece)] for piece in pieces] == [[], [], [], [], [2], [3], [4]]


def test_late_slices_near_a_promised_end_still_get_their_context(segmenter):
    scan, stream = series(8, slice_mm=1.4), segmenter.stream(starts_at_end=True)
    for z in (0, 3, 6, 1, 4, 7, 2, 5):
        stream.push(slices_of(scan)[z])
    assert_same_mask(stream.finish().mask, segmenter.segment(scan).mask)


def moved(piece, column, change):
    affine = piece.affine.copy()
    affine[:3, column] += change
    return replace(piece, affine=affine)


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda piece: replace(piece, voxels=piece.voxels[:, 1:]), "pixels"),
        (lambda piece: moved(piece, 0, (0.1, 0, 0)), "pixel size"),
        (lambda piece: moved(piece, 3, (0, 0, 0.7)), "off the series"),
        (lambda piece: moved(piece, 3, (3, 0, 0)), "off the series"),
        (lambda piece: moved(piece, 3, (0, 0, 2e6)), "far beyond"),
        (lambda piece: moved(piece, 3, (0, 0, -4)), "already pushed"),
        (lambda piece: moved(piece, 3, (0, 0, -40)), "promised"),
        (lambda piece: replace(piece, modality="MR"), "another series"),
        (lambda piece: series(), "one slice at a time"),
        (lambda piece: piece.voxels, "pydicom Dataset"),
    ],
)
def test_a_misfit_is_an_error_that_leaves_the_stream_usable(segmenter, spoil, cause):
    stream = segmenter.stream(starts_at_end=True)
    for z, piece in enumerate(slices_of(series())):
        if z == 5:
            with pytest.raises(ScanError, match=cause):
                stream.push(spoil(piece))
        stream.push(piece)
    assert_same_mask(stream.finish().mask, segmenter.segment(series()).mask)


def test_a_gap_blocks_finishing_until_it_is_filled(segmenter):
    pieces, stream = slices_of(series()), segmenter.stream()
    for piece in pieces[:6] + pieces[7:]:
        stream.push(piece)
    with pytest.raises(ScanError, match="1 slice"):
        stream.finish()
    assert sorted(mask.number for mask in stream.push(pieces[6])) == [4, 7, 16]
    assert_same_mask(stream.finish().mask, segmenter.segment(series()).mask)
    with pytest.raises(SegmentationError, match="ended"):
        stream.push(pieces[0])


def test_only_so_many_slices_wait(segmenter):
    pieces, stream = slices_of(series(60)), segmenter.stream(hold=3)
    with pytest.raises(ScanError, match="already wait"):
        for piece in pieces[::5]:
            stream.push(piece)
    assert [mask.number for z in (3, 7) for mask in stream.push(pieces[z])] == [1]


def test_memory_grows_only_by_the_mask(segmenter):
    scan, stream = series(60, side=256), segmenter.stream(slice_mm=2)
    tracemalloc.start()
    held = []
    for z, piece in enumerate(slices_of(scan)):
        stream.push(series_of(piece, StudyInstanceUID="1.1", SeriesInstanceUID="1.2", FrameOfReferenceUID="1.3")[0])
        if z in (19, 59):
            gc.collect()
            held.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert held[1] - held[0] < 1.5 * 40 * scan.voxels[0].size


@pytest.mark.parametrize("stated", [2.0, 2.0 * 1.09**0.5], ids=["across the slices", "along the table"])
def test_tilted_dicom_slices_stream_into_a_seg(segmenter, tmp_path, stated):
    datasets, stream = series_of(series(tilt=0.3), SpacingBetweenSlices=round(stated, 4)), segmenter.stream()
    for dataset in datasets:
        stream.push(dataset)
    with pytest.raises(ScanError, match="another series"):
        stream.push(series_of(series(tilt=0.3))[0])
    result, whole = stream.finish(), segmenter.segment(datasets)
    assert_same_mask(result.mask, whole.mask)
    np.testing.assert_allclose(result.scan.affine, whole.scan.affine, atol=1e-4)

    result.save_dicom_seg(tmp_path / "seg.dcm")
    referenced = pydicom.dcmread(tmp_path / "seg.dcm").ReferencedSeriesSequence[0].ReferencedInstanceSequence
    assert {item.ReferencedSOPInstanceUID for item in referenced} == {dataset.SOPInstanceUID for dataset in datasets}
    assert result.report()["labels"]["a"]["mean_intensity"] is None
    with pytest.raises(OutputError, match="does not keep"):
        result.save_preview(tmp_path / "preview.png")


def streamed(segmenter, pieces):
    stream = segmenter.stream()
    for piece in pieces:
        stream.push(piece)
    return stream.finish()


def test_a_decimal_comma_and_enhanced_slices_state_the_spacing(segmenter, tmp_path):
    paths = save_series(series_of(series(5, slice_mm=1.6), SliceThickness="1.60"), tmp_path)
    datasets = [pydicom.dcmread(io.BytesIO(path.read_bytes().replace(b"1.60", b"1,60"))) for path in paths]
    enhanced = [enhanced_of([dataset]) for dataset in series_of(series(5, slice_mm=1.6))]
    for dataset in enhanced:
        dataset.PerFrameFunctionalGroupsSequence[0].PixelMeasuresSequence[0].SliceThickness = 1.6
    for pieces in (datasets, enhanced):
        np.testing.assert_allclose(streamed(segmenter, pieces).scan.affine, read_scan(pieces).affine, atol=1e-4)


def test_the_first_slice_that_is_not_padding_shows_whether_the_scan_suits():
    segmenter = Segmenter(tiny_model(SENSOR, spacing=(1.5, 1.5, None), modality="CT"), backend="onnxruntime")
    scan = replace(series(6), voxels=series(6).voxels - 50)
    scan.voxels[:2] = -3024
    assert_same_mask(streamed(segmenter, slices_of(scan)).mask, segmenter.segment(scan).mask)
    padding, stream = slices_of(scan)[:2], segmenter.stream()
    with pytest.raises(ScanError, match="this scan is MR"):
        stream.push(replace(padding[0], modality="MR"))
    stream.push(padding[0])
    with pytest.raises(ScanError, match="Hounsfield"):
        stream.push(replace(padding[1], voxels=scan.voxels[2:3] + 500))
    with pytest.raises(ScanError, match="Hounsfield"):
        stream.finish()


def test_the_result_keeps_the_warnings_of_its_slices(segmenter):
    values = series(5).voxels.astype(np.float32)
    values[0], values[2:, 3, 3] = np.nan, np.inf
    datasets = series_of(series(5), Modality="OT", SliceThickness=2, BitsAllocated=32, RescaleIntercept=0)
    for dataset, plane in zip(datasets, values, strict=True):
        del dataset.PixelData
        dataset.FloatPixelData = plane.tobytes()
    result, whole = streamed(segmenter, datasets), segmenter.segment(datasets)
    assert_same_mask(result.mask, whole.mask)
    assert codes(result) == codes(whole) and codes(result).count("missing_values") == 1


@pytest.mark.parametrize(("shift", "expected"), [(0.05, []), (0.15, ["uneven_slices"])])
def test_what_the_reader_calls_uneven_is_so_in_a_stream(segmenter, shift, expected):
    datasets = series_of(series(6), SliceThickness=2)
    datasets[4].ImagePositionPatient[2] += shift
    assert codes(streamed(segmenter, datasets).scan) == codes(read_scan(datasets)) == expected


def test_an_implausible_mask_is_refused_unless_accepted():
    limits = Limits(shell_mm=1e-3, removed_share=1, labels=(LabelLimits(max_ml=1e6),))
    segmenter = Segmenter(tiny_model(SENSOR, spacing=(1.5, 1.5, None), limits=limits), backend="onnxruntime")
    stream = segmenter.stream()
    for piece in slices_of(series(5)):
        stream.push(piece)
    with pytest.raises(ImplausibleError, match="unsure of the outline"):
        stream.finish()
    accepted, whole = stream.finish(accept_implausible=True), segmenter.segment(series(5), accept_implausible=True)
    assert codes(accepted)[0] == "implausible_outline" and accepted.doubt == pytest.approx(whole.doubt, rel=0.01)


def test_what_cannot_stream_says_why(segmenter):
    with pytest.raises(ModelError, match="whole scan to normalise"):
        Segmenter("brain").stream()
    with pytest.raises(ModelError, match="laid out over the whole scan"):
        Segmenter(tiny_model()).stream()
    with pytest.raises(ScanError, match="axial"):
        segmenter.stream().push(Scan(np.zeros((1, 8, 8)), np.eye(4)[[2, 1, 0, 3]]))
    with pytest.raises(ScanError, match="slice_mm"):
        segmenter.stream().push(series_of(series())[0])
