"""The limits on untrusted input, and the manners of every reader: one-line errors, and silence."""

import logging
import math
import re
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from runtime.errors import ScanError
from runtime.scan import MAX_VOXELS

MAX_FILES = 100_000
MAX_HEADER_BYTES = 2**20
MAX_ARCHIVE_BYTES = 2**35
MAX_EXPANSION = 100
FREE_EXPANSION_BYTES = 2**28  # Small synthetic scans compress far better than MAX_EXPANSION.

_IGNORE_LIBRARIES = ("ignore", None, Warning, re.compile(r"(pydicom|nibabel|nrrd|PIL|runtime\.readers)\b"), 0)
_LIBRARY_LOGGERS = ("pydicom", "nibabel.global")


def volume_shape(sizes: Sequence[int], name: object) -> tuple[int, int, int]:
    """The (z, y, x) shape for a header's sizes (x, y, z, ...), if they are one volume within the limit."""
    sizes = [int(size) for size in sizes]
    if not sizes or min(sizes) < 1:
        raise ScanError(f"{name} is damaged or empty: its size is given as {sizes}")
    if len(sizes) < 3:
        raise ScanError(f"{name} is a {len(sizes)}D image, not a volume")
    if math.prod(sizes[3:]) > 1:
        raise ScanError(f"{name} is {len(sizes)}D, of size {sizes}: save the volume to segment as a 3D file")
    if math.prod(sizes) > MAX_VOXELS:
        raise ScanError(f"{name} has {math.prod(sizes):,} voxels; the limit is {MAX_VOXELS:,}")
    return sizes[2], sizes[1], sizes[0]


def check_file_count(count: int, container: object) -> None:
    if count > MAX_FILES:
        raise ScanError(f"{container} holds more than {MAX_FILES:,} files, which is the limit for one scan")


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name == "__MACOSX"


def expansion_limit(compressed_bytes: int) -> int:
    return min(max(compressed_bytes * MAX_EXPANSION, FREE_EXPANSION_BYTES), MAX_ARCHIVE_BYTES)


@contextmanager
def refusing(name: object) -> Iterator[None]:
    """Turn whatever a parser raises on bad bytes into a ScanError that names the input."""
    try:
        yield
    except ScanError:
        raise
    except EOFError as error:
        raise ScanError(f"{name} is cut short") from error
    except MemoryError as error:
        raise ScanError(f"there is not enough memory to read {name}") from error
    except Exception as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise ScanError(f"cannot read {name}: {cause[:200]}") from error


@contextmanager
def quietly() -> Iterator[None]:
    """Drop the libraries' warnings and log records, which quote paths and tags, while the block runs."""
    thread = threading.get_ident()

    def from_another_thread(_: logging.LogRecord) -> bool:
        return threading.get_ident() != thread

    with ExitStack() as undo, np.errstate(all="ignore"):
        # catch_warnings swaps the whole list, so overlapping threads would restore each other's filters.
        filters: Any = warnings.filters
        filters.insert(0, _IGNORE_LIBRARIES)
        undo.callback(lambda: _IGNORE_LIBRARIES in filters and filters.remove(_IGNORE_LIBRARIES))
        for logger in map(logging.getLogger, _LIBRARY_LOGGERS):
            logger.addFilter(from_another_thread)
            undo.callback(logger.removeFilter, from_another_thread)
        yield
