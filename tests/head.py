"""The packaged head, for machines that lack the readers' libraries."""

import gzip

import numpy as np

from runtime.sample import SAMPLE
from runtime.scan import Scan


def head_without_readers():
    """It knows this one file's layout: bytes after a NIfTI-1 header, placed by the sform."""
    data = gzip.decompress(SAMPLE.read_bytes())
    shape = np.frombuffer(data, "<i2", 3, offset=42)[::-1]
    affine = np.vstack([np.frombuffer(data, "<f4", 12, offset=280).reshape(3, 4), [0, 0, 0, 1]])
    return Scan(np.frombuffer(data, np.uint8, offset=352).reshape(shape), np.diag([-1, -1, 1, 1]) @ affine)
