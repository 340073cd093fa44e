"""Synthetic DICOM series, whose right reading is the Scan that they were made from."""

import copy

import imagecodecs
import numpy as np
from pydicom import Dataset, uid
from pydicom.dataset import FileMetaDataset
from pydicom.encaps import encapsulate
from pydicom.valuerep import format_number_as_ds

from runtime.scan import Scan

INTERCEPT = -1024
ENCODERS = {
    uid.JPEGLosslessSV1: lambda plane: imagecodecs.jpeg8_encode(plane.view("u2"), lossless=True, bitspersample=16),
    uid.JPEGLSLossless: lambda plane: imagecodecs.jpegls_encode(plane.view("u2")),
    uid.JPEG2000Lossless: lambda plane: imagecodecs.jpeg2k_encode(plane, codecformat="j2k", reversible=True),
}
FUNCTIONAL_GROUPS = {
    "PlanePositionSequence": ("ImagePositionPatient",),
    "PlaneOrientationSequence": ("ImageOrientationPatient",),
    "PixelMeasuresSequence": ("PixelSpacing",),
    "PixelValueTransformationSequence": ("RescaleSlope", "RescaleIntercept"),
}


def noise_scan(shape=(6, 9, 11), seed=0):
    """Every voxel differs from its neighbours, on an oblique grid with three different spacings."""
    turn = np.array([[2, -1, 2], [2, 2, -1], [-1, 2, 2]]) / 3
    affine = np.eye(4)
    affine[:3] = np.c_[turn * (0.5, 0.9, 2.5), (-20, 13, 105)]
    return Scan(np.random.default_rng(seed).integers(-1100, 2000, shape, dtype=np.int16), affine)


def assert_same_scan(found, expected):
    np.testing.assert_array_equal(found.voxels, expected.voxels)
    np.testing.assert_allclose(found.affine, expected.affine, atol=1e-4)


def codes(scan):
    return [warning.code for warning in scan.warnings]


def decimals(values):
    return [format_number_as_ds(float(value)) for value in values]


def dataset_of(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def series_of(scan, **tags):
    """One CT dataset for each z of an int16 scan. `tags` replace the defaults."""
    spacing = scan.spacing
    common = {
        "SOPClassUID": uid.CTImageStorage,
        "ImageType": ["ORIGINAL", "PRIMARY", "AXIAL"],
        "Modality": "CT",
        "PatientName": "Quill^Ottoline",
        "PatientID": "MRN-77120",
        "PatientBirthDate": "19510203",
        "StudyInstanceUID": uid.generate_uid(),
        "SeriesInstanceUID": uid.generate_uid(),
        "FrameOfReferenceUID": uid.generate_uid(),
        "SeriesNumber": 2,
        "ImageOrientationPatient": decimals((scan.affine[:3, :2] / spacing[:2]).T.ravel()),
        "PixelSpacing": decimals((spacing[1], spacing[0])),
        "Rows": scan.voxels.shape[1],
        "Columns": scan.voxels.shape[2],
        "SamplesPerPixel": 1,
        "PhotometricInterpretation": "MONOCHROME2",
        "BitsAllocated": 16,
        "BitsStored": 16,
        "HighBit": 15,
        "PixelRepresentation": 1,
        "RescaleSlope": 1,
        "RescaleIntercept": INTERCEPT,
    }
    datasets = []
    for z, plane in enumerate(scan.voxels):
        own = {
            "SOPInstanceUID": uid.generate_uid(),
            "InstanceNumber": z + 1,
            "ImagePositionPatient": decimals((scan.affine @ (0, 0, z, 1))[:3]),
        }
        dataset = dataset_of(**common | own | tags)
        dataset.add_new("PixelData", "OW", (plane - INTERCEPT).astype("<i2").tobytes())
        dataset.file_meta = FileMetaDataset(dataset_of(TransferSyntaxUID=uid.ExplicitVRLittleEndian))
        datasets.append(dataset)
    return datasets


def enhanced_of(datasets):
    """The same slices as the frames of one Enhanced CT instance."""
    enhanced = copy.deepcopy(datasets[0])
    enhanced.SOPClassUID, enhanced.NumberOfFrames = uid.EnhancedCTImageStorage, len(datasets)
    enhanced.PixelData = b"".join(dataset.PixelData for dataset in datasets)
    enhanced.PerFrameFunctionalGroupsSequence = [Dataset() for _ in datasets]
    for sequence, keywords in FUNCTIONAL_GROUPS.items():
        for groups, dataset in zip(enhanced.PerFrameFunctionalGroupsSequence, datasets, strict=True):
            setattr(groups, sequence, [dataset_of(**{keyword: dataset.get(keyword) for keyword in keywords})])
        for keyword in keywords:
            delattr(enhanced, keyword)
    return enhanced


def transcoded(dataset, syntax):
    dataset = copy.deepcopy(dataset)
    planes = np.frombuffer(dataset.PixelData, "<i2").reshape(-1, dataset.Rows, dataset.Columns)
    if syntax == uid.RLELossless:
        dataset.compress(syntax)
    elif syntax in ENCODERS:
        dataset.PixelData = encapsulate([bytes(ENCODERS[syntax](plane)) for plane in planes])
        dataset["PixelData"].VR, dataset["PixelData"].is_undefined_length = "OB", True
    elif syntax == uid.ExplicitVRBigEndian:
        dataset.PixelData = planes.byteswap().tobytes()
    dataset.file_meta.TransferSyntaxUID = syntax
    return dataset


def save_series(datasets, folder, prefix="IM"):
    folder.mkdir(parents=True, exist_ok=True)
    paths = [folder / f"{prefix}{index}.dcm" for index in range(len(datasets))]
    for dataset, path in zip(datasets, paths, strict=True):
        dataset.save_as(path, enforce_file_format=True)
    return paths
