"""What the stored values of a DICOM series mean."""

import imagecodecs
import numpy as np
import pydicom
import pytest
from pydicom import uid
from pydicom.encaps import encapsulate

from runtime import ScanError, read_scan
from tests.dicom_series import codes, dataset_of, noise_scan, save_series, series_of, transcoded

SCAN = noise_scan()
SIGNAL = np.abs(SCAN.voxels)
SIGNAL[0, 4, 4] = 0
OUTSIDE = np.zeros(SIGNAL.shape, bool)
OUTSIDE[:, :, :2] = OUTSIDE[:, 0] = OUTSIDE[-1] = True


def storing(values, **tags):
    """An MR series, unless `tags` say otherwise, that stores just these values."""
    datasets = series_of(SCAN, **{"Modality": "MR", "RescaleIntercept": 0} | tags)
    for dataset, plane in zip(datasets, values, strict=True):
        dataset.PixelData = plane.astype("<i2").tobytes()
    return datasets


def read_saved(datasets, folder, syntax=uid.ExplicitVRLittleEndian):
    """From files, whose tags are bytes, and from datasets, whose tags are values."""
    save_series([transcoded(dataset, syntax) for dataset in datasets], folder)
    scan = read_scan(folder)
    np.testing.assert_array_equal(read_scan(datasets).voxels, scan.voxels)
    return scan


@pytest.mark.parametrize(
    ("stored", "tags"),
    [
        (4095 - SIGNAL, {"PixelRepresentation": 0, "BitsStored": 12}),
        (4095 - SIGNAL, {"PixelRepresentation": 0}),
        (~SIGNAL, {"PixelRepresentation": 0}),
        (~SIGNAL, {}),
    ],
)
def test_an_inverted_mr_is_turned_back(stored, tags):
    scan = read_scan(storing(stored, PhotometricInterpretation="MONOCHROME1", **tags))
    np.testing.assert_array_equal(scan.voxels, SIGNAL)
    assert codes(scan) == ["values_inverted"]


@pytest.mark.parametrize("tags", [{"Modality": "CT"}, {"Modality": "PT"}, {"RescaleType": "ms"}])
def test_values_with_units_are_never_turned(tags):
    scan = read_scan(storing(SIGNAL, PhotometricInterpretation="MONOCHROME1", **tags))
    np.testing.assert_array_equal(scan.voxels, SIGNAL)
    assert not scan.warnings


def test_a_partly_inverted_mr_is_refused():
    datasets = storing(SIGNAL)
    datasets[2].PhotometricInterpretation = "MONOCHROME1"
    with pytest.raises(ScanError, match="only some slices"):
        read_scan(datasets)


@pytest.mark.parametrize("syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRBigEndian], ids=["implicit", "big"])
@pytest.mark.parametrize(
    ("padding", "tags", "background"),
    [
        (-32768, {"PixelPaddingValue": -32768}, 0),
        (-1, {"PixelPaddingValue": 65535, "PixelRepresentation": 0}, 0),
        (-2500, {"PixelPaddingValue": -2000, "PixelPaddingRangeLimit": -3000}, 0),
        (30000, {"PixelPaddingValue": 30000, "Modality": "CT"}, -1000),
        (-3024, {"PixelPaddingValue": -3024, "Modality": "CT"}, -3024),
        (-32768, {"PixelPaddingValue": -32768, "Modality": "OT", "RescaleIntercept": -70}, -70),
    ],
)
def test_padding_is_background(tmp_path, syntax, padding, tags, background):
    scan = read_saved(storing(np.where(OUTSIDE, padding, SIGNAL), **tags), tmp_path, syntax)
    np.testing.assert_array_equal(scan.voxels, np.where(OUTSIDE, background, SIGNAL + tags.get("RescaleIntercept", 0)))
    assert scan.voxels.dtype == (np.float32 if tags.get("Modality") == "OT" else np.int16)


def test_tissue_that_has_the_padding_value_stays():
    values = np.where(OUTSIDE, 0, SCAN.voxels | 1)
    values[2, 4, 5] = 0
    scan = read_scan(storing(values, Modality="CT", PixelPaddingValue=0))
    np.testing.assert_array_equal(scan.voxels, np.where(OUTSIDE, -1000, values))


def test_padding_does_not_shift_an_inverted_mr():
    stored = np.where(OUTSIDE, 30000, 4095 - SIGNAL)
    scan = read_scan(storing(stored, PhotometricInterpretation="MONOCHROME1", PixelPaddingValue=30000))
    np.testing.assert_array_equal(scan.voxels, np.where(OUTSIDE, 0, SIGNAL))


@pytest.mark.parametrize(
    ("values", "is_signed", "bits_stored", "encode"),
    [
        (SIGNAL * 16, 0, 12, lambda plane: imagecodecs.jpeg2k_encode(plane.view("u2"), codecformat="j2k")),
        (SCAN.voxels * 8, 1, 12, lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="jp2")),
        (SCAN.voxels, 1, 16, lambda plane: imagecodecs.jpeg2k_encode(plane.view("u2") & 8191, bitspersample=13)),
        (SIGNAL * 16, 0, 12, lambda plane: imagecodecs.jpegls_encode(plane.view("u2"))),
    ],
    ids=["16 bits as 12", "signed, boxed", "13 unsigned bits as 16 signed", "JPEG-LS"],
)
def test_the_codestream_says_how_many_bits_a_value_has(values, is_signed, bits_stored, encode):
    datasets = storing(values, PixelRepresentation=is_signed, BitsStored=bits_stored)
    for dataset, plane in zip(datasets, values, strict=True):
        encoded = bytes(encode(plane))
        dataset.PixelData, is_jpeg_ls = encapsulate([encoded]), encoded.startswith(b"\xff\xd8")
        dataset.file_meta.TransferSyntaxUID = uid.JPEGLSLossless if is_jpeg_ls else uid.JPEG2000Lossless
    np.testing.assert_array_equal(read_scan(datasets).voxels, values)


@pytest.mark.parametrize(
    "syntax", [uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian], ids=["implicit", "explicit"]
)
@pytest.mark.parametrize(
    ("bits", "kind", "dtype"), [(16, "OW", "<u2"), (12, "OW", "<u2"), (12, "US", int), (8, "OW", "u1")]
)
def test_a_lookup_table_takes_the_place_of_the_rescale(tmp_path, syntax, bits, kind, dtype):
    entries = np.random.default_rng(0).integers(0, 2 ** min(bits, 15), 1000).astype(dtype)
    table = dataset_of(ModalityLUTType="US")
    table.add_new("LUTDescriptor", "SS", [len(entries), -200, bits])
    table.add_new("LUTData", kind, entries.tobytes() if kind == "OW" else entries.tolist())
    datasets = storing(SCAN.voxels, ModalityLUTSequence=[table], RescaleSlope=16)
    expected = entries[np.clip(SCAN.voxels + 200, 0, 999)]
    np.testing.assert_array_equal(read_saved(datasets, tmp_path, syntax).voxels, expected)


def test_a_lookup_table_is_applied_as_pydicom_does():
    table = dataset_of(ModalityLUTType="HU")
    table.add_new("LUTDescriptor", "US", [1024, 100, 16])
    table.add_new("LUTData", "US", list(range(0, 3072, 3)))
    datasets = storing(SIGNAL, ModalityLUTSequence=[table], PixelRepresentation=0)
    scan = read_scan(datasets)
    expected = [pydicom.pixels.apply_modality_lut(dataset.pixel_array, dataset) for dataset in datasets]
    np.testing.assert_array_equal(scan.voxels, expected)
    assert scan.units == "HU"


@pytest.mark.parametrize(
    ("stated", "units"), [(None, None), ("US", None), ("hu", "HU"), ("Hounsfield Unit", "HU"), ("mg/ml", "MG/ML")]
)
def test_units_are_what_the_file_says(stated, units):
    assert read_scan(series_of(SCAN, RescaleType=stated)).units == units


def test_slices_in_different_units_are_not_stacked():
    datasets = series_of(SCAN, RescaleType="HU")
    datasets[-1].RescaleType = "MGML"
    with pytest.raises(ScanError, match="different units: 'HU', 'MGML'"):
        read_scan(datasets)
