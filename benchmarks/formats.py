"""A scan saved in each of the formats that the benchmarks read."""

import io
import zipfile

import numpy as np
from PIL import Image
from pydicom import uid

from runtime.writers.volume import write_volume
from tests.dicom_series import save_series, series_of, transcoded

SYNTAXES = {"dicom-jpeg-lossless": uid.JPEGLosslessSV1, "dicom-jpeg-2000": uid.JPEG2000Lossless}
FORMATS = ("nii.gz", "nii", "nrrd", "mha", "dicom", "zip", *SYNTAXES, "png")
# Encoding is slow, so in a compressed series each of this many slices stands in for its neighbours.
ENCODED_SLICES = 100


def save_as(kind, scan, folder, modality="CT"):
    path = folder / f"scan.{kind}"
    if kind == "png":
        path.mkdir()
        for z, plane in enumerate(scan.voxels):
            Image.fromarray(plane.astype(np.uint16)).save(path / f"{z}.png", compress_level=1)
    elif kind == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
            for z, dataset in enumerate(series_of(scan, Modality=modality)):
                dataset.save_as(buffer := io.BytesIO(), enforce_file_format=True)
                archive.writestr(f"{z}.dcm", buffer.getvalue())
    elif kind.startswith("dicom"):
        datasets = series_of(scan, Modality=modality)
        save_series(_compressed(datasets, SYNTAXES[kind]) if kind in SYNTAXES else datasets, path)
    else:
        write_volume(scan, scan.voxels[None], path)
    return path


def _compressed(datasets, syntax):
    run = -(-len(datasets) // ENCODED_SLICES)
    for start in range(0, len(datasets), run):
        encoded = transcoded(datasets[start], syntax)
        for dataset in datasets[start : start + run]:
            dataset["PixelData"], dataset.file_meta = encoded["PixelData"], encoded.file_meta
    return datasets
