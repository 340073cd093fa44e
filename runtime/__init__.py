"""Segment CT and MRI scans: `Segmenter("brain").segment("head.nii.gz").save("mask.nii.gz")`."""

from importlib import import_module
from typing import TYPE_CHECKING

from runtime.caveats import Caveat
from runtime.errors import (
    BackendError,
    CancelledError,
    ImplausibleError,
    ModalityError,
    ModelError,
    OutputError,
    ScanError,
    SegmentationError,
)

if TYPE_CHECKING:
    from runtime.readers import VolumeInfo, list_volumes, read_scan
    from runtime.result import Result
    from runtime.scan import Scan
    from runtime.segmenter import Segmenter
    from runtime.stream import SliceMask, Stream
    from runtime.writers.label_table import read_label_table
    from runtime.writers.options import OutputOptions

__all__ = [
    "BackendError",
    "CancelledError",
    "Caveat",
    "ImplausibleError",
    "ModalityError",
    "ModelError",
    "OutputError",
    "OutputOptions",
    "Result",
    "Scan",
    "ScanError",
    "SegmentationError",
    "Segmenter",
    "SliceMask",
    "Stream",
    "VolumeInfo",
    "list_volumes",
    "read_label_table",
    "read_scan",
]
# Imported on first use, so that the command can start reading, or be interrupted, before NumPy and Numba load.
_HOMES = {
    "list_volumes": "readers",
    "read_scan": "readers",
    "VolumeInfo": "readers",
    "OutputOptions": "writers.options",
    "read_label_table": "writers.label_table",
    "Result": "result",
    "Scan": "scan",
    "Segmenter": "segmenter",
    "SliceMask": "stream",
    "Stream": "stream",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)

    def __dir__() -> list[str]:
        return __all__
