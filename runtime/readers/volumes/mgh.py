"""FreeSurfer's MGH, and its gzipped form MGZ."""

from functools import partial
from typing import Any

import numpy as np
from nibabel.freesurfer.mghformat import DATA_OFFSET, MGHHeader, data_type_codes, header_dtype

from runtime.errors import ScanError
from runtime.readers.entries import Entry, files_of
from runtime.readers.guards import volume_shape
from runtime.readers.holding import OneVolume
from runtime.readers.volumes.stored import decoded, gzip_or_raw, read_voxels
from runtime.scan.spaces import FLIP_RAS_LPS
from runtime.support.endings import Format


def voxel_file(entry: Entry) -> Entry:
    return entry


def open_volume(entry: Entry) -> OneVolume:
    encoding = gzip_or_raw(entry)
    with decoded(entry, encoding) as stream:
        block = stream.read(header_dtype.itemsize)
    if len(block) < header_dtype.itemsize or (fields := np.frombuffer(block, header_dtype)[0])["version"] != 1:
        raise ScanError(f"{entry} is cut short, or has no MGH header")
    shape = volume_shape(fields["dims"], entry)
    if fields["goodRASFlag"] <= 0:  # nibabel would assume 1 mm coronal slices.
        raise ScanError(f"{entry} has no voxel size: its header marks its geometry as not valid")
    header: Any = MGHHeader(block)
    if int(fields["type"]) not in data_type_codes.value_set():
        raise ScanError(f"{entry} has the unknown voxel type {fields['type']}")
    return OneVolume(
        format=Format.MGH.value,
        shape=shape,
        affine=FLIP_RAS_LPS @ header.get_affine(),
        load=partial(read_voxels, entry, shape, header.get_data_dtype(), encoding, skip=DATA_OFFSET),
        files=files_of(entry),
    )
