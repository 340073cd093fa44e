"""Allocating whole volumes, and giving memory back."""

import ctypes
import math
import mmap
import sys

import numpy as np
from numpy.typing import DTypeLike

_LARGE_BYTES = 2**26


def zeros(shape: tuple[int, ...], dtype: DTypeLike) -> np.ndarray:
    """Like np.zeros, but in ordinary pages, so that the empty parts of a mask take no memory.

    NumPy asks for huge pages. In a virtual machine that hands free memory back to its host, touching those
    for the first time also takes longer than reading the scan.
    """
    size = math.prod(shape) * np.dtype(dtype).itemsize
    if size < _LARGE_BYTES:
        return np.zeros(shape, dtype)
    try:
        return np.ndarray(shape, dtype, mmap.mmap(-1, size, access=mmap.ACCESS_COPY))
    except OSError as error:
        raise MemoryError(f"no room for {size >> 20:,} MiB") from error


def release_freed_memory() -> None:
    """A larger scan makes a backend replace its buffers, and glibc would hold on to the old ones' pages."""
    if sys.platform == "linux" and (trim := getattr(ctypes.CDLL(None), "malloc_trim", None)):
        trim(0)
