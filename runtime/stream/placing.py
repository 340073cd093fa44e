"""Where slices that arrive one at a time belong in their series."""

import numpy as np

from runtime.errors import ScanError
from runtime.scan import MAX_EXTENT_MM, Scan
from runtime.scan.axes import nearest_axes
from runtime.scan.headers import DicomHeader

POSITION_TOLERANCE_SLICES = 0.1
HEADER_ROUNDING_MM = 0.01
MAX_TILT_DEGREES = 35
_SERIES_TAGS = ("StudyInstanceUID", "SeriesInstanceUID", "FrameOfReferenceUID")


class Series:
    """Evenly spaced parallel slices, numbered from the first to arrive, along its affine's z."""

    def __init__(self, first: Scan, slice_mm: float | None) -> None:
        if nearest_axes(first.affine)[0][0] != 0:
            raise ScanError("only axial slices can be streamed; segment this series whole")
        self.plane_shape, self.modality, self._identity = first.voxels.shape[1:], first.modality, _identity(first)
        self._affine = first.affine
        self._slice_mm = slice_mm or _stated_spacing(first)
        self._positions: dict[int, np.ndarray] = {}
        self.indices = range(0)

    @property
    def step(self) -> np.ndarray:
        """From one slice to the next, in LPS mm. Gantry tilt shows once there are two."""
        if len(self.indices) < 2:
            return self._affine[:3, 2] / np.linalg.norm(self._affine[:3, 2]) * self._slice_mm
        return (self._positions[self.indices[-1]] - self._positions[self.indices[0]]) / (len(self.indices) - 1)

    @property
    def affine(self) -> np.ndarray:
        affine = self._affine.copy()
        affine[:3, 2], affine[:3, 3] = self.step, self._positions[self.indices[0]]
        return affine

    @property
    def missing(self) -> int:
        return len(self.indices) - len(self._positions)

    def __contains__(self, index: int) -> bool:
        return index in self._positions

    def position(self, index: int) -> np.ndarray:
        return self._positions[index]

    def locate(self, piece: Scan) -> int:
        """The slice's number. Raises, and changes nothing, if it does not fit."""
        if piece.voxels.shape[1:] != self.plane_shape:
            raise ScanError(f"the slice has {piece.voxels.shape[1:]} pixels, but the series has {self.plane_shape}")
        if (_identity(piece), piece.modality) != (self._identity, self.modality):
            raise ScanError("the slice belongs to another series")
        corner_shift = np.abs(piece.affine - self._affine)[:3, :2] @ self.plane_shape[::-1]
        if corner_shift.max() > 0.25 * min(piece.spacing[:2]):
            raise ScanError("the slice's orientation or pixel size differs from the series'")
        if not self._positions:
            return 0
        step, offset = self.step, piece.affine[:3, 3] - self._positions[0]
        normal = np.cross(self._affine[:3, 0], self._affine[:3, 1])
        normal /= np.linalg.norm(normal)
        index = round(float(offset @ normal / (step @ normal)))
        error = offset - index * step
        leans_little = abs(offset @ normal) > np.cos(np.radians(MAX_TILT_DEGREES)) * np.linalg.norm(offset)
        if len(self.indices) == 1 and leans_little:
            # The second slice shows the tilt. Vendors state the spacing across the slices, or along the table.
            along_table = round(float(np.linalg.norm(offset)) / self._slice_mm) * int(np.sign(offset @ step))
            index, error = min(
                (index, error @ normal),
                (along_table, np.linalg.norm(offset) - abs(along_table) * self._slice_mm),
                key=lambda reading: abs(reading[1]),
            )
        tolerance = POSITION_TOLERANCE_SLICES * self._slice_mm + HEADER_ROUNDING_MM * abs(index) / len(self.indices)
        if np.linalg.norm(error) > tolerance or np.linalg.norm(offset) > MAX_EXTENT_MM:
            raise ScanError(
                f"the slice lies {np.linalg.norm(error):.2f} mm off the series' even {self._slice_mm:g} mm steps,"
                " or far beyond it; if that spacing is wrong, start a stream with slice_mm"
            )
        if index in self:
            raise ScanError("a slice at this position was already pushed")
        return index

    def add(self, index: int, piece: Scan) -> None:
        self._positions[index] = piece.affine[:3, 3]
        self.indices = range(min(index, self.indices.start), max(index + 1, self.indices.stop))


def _identity(piece: Scan) -> list[str] | None:
    if not isinstance(piece.header, DicomHeader):
        return None
    return [str(piece.header.frames[0].instance.get(tag)) for tag in _SERIES_TAGS]


def _stated_spacing(piece: Scan) -> float:
    if not isinstance(piece.header, DicomHeader):
        return piece.spacing[2]
    instance = piece.header.frames[0].instance
    if stated := instance.get("SpacingBetweenSlices") or instance.get("SliceThickness"):
        return abs(float(stated))
    raise ScanError("the slice does not state its spacing; start the stream with slice_mm")
