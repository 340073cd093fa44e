"""One DICOM volume: its geometry, values and encodings."""

import threading

import numpy as np
import pydicom
import pytest
import SimpleITK
from pydicom import uid

from runtime import Scan, ScanError, read_scan
from runtime.readers import dicom_slice
from runtime.readers.dicom import pixels
from tests.dicom_series import (
    ENCODERS,
    assert_same_scan,
    decimals,
    enhanced_of,
    noise_scan,
    save_series,
    series_of,
    transcoded,
)
from tests.phantoms import ORIENTATIONS, restored_scan

SCAN = noise_scan()
SYNTAXES = [*uid.UncompressedTransferSyntaxes, uid.RLELossless, *ENCODERS]


def with_heights(heights):
    """A series whose values are ten times each slice's height, so that interpolation is exact."""
    ramp = (10 * np.array(heights)).round().astype(np.int16)[:, None, None] * np.ones((4, 5), np.int16)
    datasets = series_of(Scan(ramp, np.eye(4)))
    for dataset, height in zip(datasets, heights, strict=True):
        dataset.ImagePositionPatient = decimals((0, 0, height))
    return datasets


def test_the_generator_agrees_with_simpleitk(tmp_path):
    assert_same_scan(read_scan(SimpleITK.ReadImage(save_series(series_of(SCAN), tmp_path))), SCAN)


def test_a_shuffled_folder_remembers_its_source(tmp_path):
    datasets = series_of(SCAN, InstanceNumber=1)
    paths = save_series([datasets[z] for z in (3, 0, 5, 1, 4, 2)], tmp_path / "a" / "b")
    scan = read_scan(tmp_path)
    assert_same_scan(scan, SCAN)
    assert (scan.voxels.dtype, scan.modality, scan.warnings, set(scan.files)) == (np.int16, "CT", (), set(paths))
    assert not scan.header.resampled
    for frame, dataset in zip(scan.header.frames, datasets, strict=True):
        assert (frame.instance.SOPInstanceUID, frame.number) == (dataset.SOPInstanceUID, None)
        assert frame.position == pytest.approx(dataset.ImagePositionPatient)


def test_every_orientation_puts_each_voxel_in_its_place():
    for order, flips in ORIENTATIONS:
        scan = read_scan(series_of(restored_scan(SCAN, order, flips)))
        z, y, x = np.indices(scan.voxels.shape).reshape(3, -1)
        source = np.linalg.inv(SCAN.affine) @ scan.affine @ np.stack([x, y, z, np.ones_like(x)])
        np.testing.assert_allclose(source, source.round(), atol=1e-4)
        np.testing.assert_array_equal(scan.voxels.ravel(), SCAN.voxels[tuple(source[2::-1].round().astype(int))])


def test_gantry_tilt_stays_as_shear():
    tilted = Scan(SCAN.voxels, [[0.5, 0, 0, 1], [0, 0.8, 0, 2], [0, -0.6, 3, 3], [0, 0, 0, 1]])
    assert_same_scan(read_scan(series_of(tilted)), tilted)


@pytest.mark.parametrize("syntax", SYNTAXES, ids=lambda syntax: syntax.keyword)
@pytest.mark.parametrize("enhanced", [False, True])
def test_encodings_are_read_and_refused_when_cut(tmp_path, syntax, enhanced):
    datasets = [enhanced_of(series_of(SCAN)[::-1])] if enhanced else series_of(SCAN)
    paths = save_series([transcoded(dataset, syntax) for dataset in datasets], tmp_path)
    scan = read_scan(tmp_path)
    assert_same_scan(scan, SCAN)
    assert [frame.number for frame in scan.header.frames] == ([6, 5, 4, 3, 2, 1] if enhanced else [None] * 6)
    assert_same_scan(read_scan([pydicom.dcmread(path) for path in paths]), SCAN)
    paths[-1].write_bytes(paths[-1].read_bytes()[:-30])
    with pytest.raises(ScanError, match=f"{paths[-1].name} is cut short"):
        read_scan(tmp_path)


@pytest.mark.parametrize("threads", [1, 2])
def test_compressed_slices_are_decoded_on_the_threads_allowed(tmp_path, monkeypatch, threads):
    scan, decode, seen = noise_scan((20, 9, 11)), pixels._decode, set()
    paths = save_series([transcoded(dataset, uid.JPEG2000Lossless) for dataset in series_of(scan)], tmp_path)
    monkeypatch.setattr(pixels, "_decode", lambda *given: seen.add(threading.get_ident()) or decode(*given))
    assert_same_scan(read_scan(tmp_path, threads=threads), scan)
    assert len(seen) <= threads and (threading.get_ident() in seen) == (threads == 1)

    running = threading.active_count()
    paths[7].write_bytes(paths[7].read_bytes().replace(b"\xff\x4f\xff\x51", b"junk"))
    with pytest.raises(ScanError, match=f"cannot read .*{paths[7].name}"):
        read_scan(tmp_path, threads=threads)
    assert threading.active_count() == running


@pytest.mark.parametrize(("implicit", "little"), [(True, True), (False, True), (False, False)])
def test_files_without_preamble_or_meta(tmp_path, implicit, little):
    for z, dataset in enumerate(series_of(SCAN)):
        dataset = dataset if little else transcoded(dataset, uid.ExplicitVRBigEndian)
        del dataset.file_meta
        dataset.save_as(tmp_path / f"I.{z:03}", implicit_vr=implicit, little_endian=little)
    assert_same_scan(read_scan(tmp_path), SCAN)


def test_an_end_slice_cut_at_any_byte_is_refused_by_name(tmp_path):
    path = save_series(series_of(noise_scan((3, 2, 3))), tmp_path)[-1]
    whole = path.read_bytes()
    for length in range(0, len(whole), 3):
        path.write_bytes(whole[:length])
        with pytest.raises(ScanError, match=path.name):
            read_scan(tmp_path)


def test_padding_after_the_pixels_is_ignored():
    datasets = series_of(SCAN)
    datasets[1].PixelData += bytes(64)
    assert_same_scan(read_scan(datasets), SCAN)


def test_jitter_is_read_as_even():
    scan = read_scan(with_heights([0, 1.001, 1.999, 3.001, 4]))
    assert not scan.header.resampled and not scan.warnings and len(scan.voxels) == 5


@pytest.mark.parametrize(("heights", "warning"), [([0, 2, 4, 8, 10], "missing"), ([0, 1.5, 3, 7, 11, 15], "1.5 to 4")])
def test_uneven_slices_lie_at_their_true_heights(heights, warning):
    scan = read_scan(with_heights(heights))
    grid = scan.affine[2, 2] * np.arange(len(scan.voxels)) + scan.affine[2, 3]
    assert scan.voxels[:, 0, 0] == pytest.approx(10 * grid, abs=0.5)
    assert grid[[0, -1]] == pytest.approx([0, heights[-1]])
    assert scan.header.resampled and [frame.position[2] for frame in scan.header.frames] == heights
    assert warning in scan.warnings[0]


def test_a_wide_gap_is_refused():
    with pytest.raises(ScanError, match="gap of 40 mm between dataset 2 and dataset 3"):
        read_scan(with_heights([0, 2, 4, 44, 46]))


def test_a_slice_off_to_the_side_is_refused():
    datasets = with_heights([0, 1, 2, 3])
    datasets[2].ImagePositionPatient = [7, 0, 2]
    with pytest.raises(ScanError, match="dataset 2 lies 7 mm to the side"):
        read_scan(datasets)


@pytest.mark.parametrize(
    ("tags", "stored", "expected", "dtype"),
    [
        ({"PixelRepresentation": 0, "RescaleIntercept": None, "RescaleSlope": None}, 40000, 40000, np.float32),
        ({"PixelRepresentation": 0, "RescaleIntercept": -32768}, 40000, 7232, np.int16),
        ({"PixelRepresentation": 0, "BitsStored": 12}, 0xF064, 100 - 1024, np.int16),
        ({"BitsStored": 12}, 0x0FFF, -1025, np.int16),
        ({"RescaleSlope": 2}, 600, 176, np.int16),
        ({"RescaleSlope": 0.5}, 3, -1022.5, np.float32),
        ({}, 0x8000, -33792, np.float32),
    ],
)
def test_each_slice_has_its_own_rescale(tags, stored, expected, dtype):
    datasets = series_of(SCAN)
    datasets[3].update(tags | {"PixelData": np.full(SCAN.voxels[3].shape, stored, "<u2").tobytes()})
    voxels = read_scan(datasets).voxels
    assert voxels.dtype == dtype and (voxels[3] == expected).all()
    np.testing.assert_array_equal(np.delete(voxels, 3, 0), np.delete(SCAN.voxels, 3, 0))


@pytest.mark.parametrize(
    ("tags", "cause"),
    [
        ({"ImageOrientationPatient": [1, 0, 0, 1, 0, 0]}, "invalid ImageOrientationPatient"),
        ({"PixelSpacing": [0, 1]}, "PixelSpacing"),
        ({"PixelSpacing": None}, "without a position"),
        ({"RescaleSlope": 0}, "RescaleSlope"),
        ({"Columns": 10}, "more pixel data"),
        ({"SamplesPerPixel": 3}, "colour"),
        ({"Rows": 65535, "Columns": 65535}, "limit"),
        ({"NumberOfFrames": 2**30}, "limit"),
    ],
)
def test_bad_headers_are_refused(tags, cause):
    with pytest.raises(ScanError, match=cause):
        read_scan(series_of(SCAN, **tags))


def test_one_slice_for_streaming():
    dataset = series_of(SCAN)[2]
    del dataset.file_meta
    scan = dicom_slice(dataset)
    expected = SCAN.affine @ [[1, 0, 0, 0], [0, 1, 0, 0], [0, 0, 1 / SCAN.spacing[2], 2], [0, 0, 0, 1]]
    assert_same_scan(scan, Scan(SCAN.voxels[2:3], expected))
    assert scan.modality == "CT" and scan.header.frames[0].instance is dataset
    with pytest.raises(ScanError, match="6 frames"):
        dicom_slice(enhanced_of(series_of(SCAN)))
    with pytest.raises(ScanError, match="scout"):
        dicom_slice(series_of(SCAN, ImageType=["ORIGINAL", "PRIMARY", "LOCALIZER"])[0])
    with pytest.raises(ScanError, match="single 2D slice"):
        read_scan(dataset)
