"""Segment CT and MRI scans: `Segmenter("brain").segment("head.nii.gz").save("mask.nii.gz")`."""

from runtime.errors import BackendError, CancelledError, ModelError, OutputError, ScanError, SegmentationError
from runtime.readers import read_scan
from runtime.result import Result
from runtime.scan import Scan
from runtime.segmenter import Segmenter
from runtime.stream import SliceMask, Stream

__all__ = [
    "BackendError",
    "CancelledError",
    "ModelError",
    "OutputError",
    "Result",
    "Scan",
    "ScanError",
    "SegmentationError",
    "Segmenter",
    "SliceMask",
    "Stream",
    "read_scan",
]
