"""Where slices that arrive one at a time belong in their series."""

import math

import numpy as np

from runtime.caveats import Caveat
from runtime.errors import ScanError
from runtime.scan import MAX_EXTENT_MM, Scan
from runtime.scan.axes import nearest_axes
from runtime.scan.headers import DicomHeader
from runtime.scan.stacking import MOST_STEP_ERROR, is_even, share_plane_grid, sideways_limit_mm

HEADER_ROUNDING_MM = 0.01
MAX_TILT_DEGREES = 35
_NEARLY_EVEN = Caveat("uneven_slices", "the slices are up to a tenth of a step from even, and were taken as even")


class Series:
    """Evenly spaced parallel slices, numbered from the first to arrive, along its affine's z."""

    def __init__(self, first: Scan, slice_mm: float | None) -> None:
        if nearest_axes(first.affine)[0][0] != 0:
            raise ScanError("only axial slices can be streamed; segment this series whole")
        self.plane_shape, self.modality, self.units = first.voxels.shape[1:], first.modality, first.units
        self._affine, self._grid, self._identity = first.affine, _plane_grid(first), _identity(first)
        self._normal = _unit(np.cross(first.affine[:3, 0], first.affine[:3, 1]))
        self._sideways_mm = sideways_limit_mm(first.spacing[:2])
        self._slice_mm = slice_mm or _stated_spacing(first)
        self._positions: dict[int, np.ndarray] = {}
        self.indices = range(0)

    @property
    def step(self) -> np.ndarray:
        """From one slice to the next, in LPS mm. Gantry tilt shows once there are two."""
        if len(self.indices) < 2:
            return _unit(self._affine[:3, 2]) * self._slice_mm
        return (self._positions[self.indices[-1]] - self._positions[self.indices[0]]) / (len(self.indices) - 1)

    @property
    def affine(self) -> np.ndarray:
        affine = self._affine.copy()
        affine[:3, 2], affine[:3, 3] = self.step, self._positions[self.indices[0]]
        return affine

    @property
    def missing(self) -> int:
        return len(self.indices) - len(self._positions)

    @property
    def warnings(self) -> list[Caveat]:
        """Of the complete series. The reader would interpolate it, which a stream cannot."""
        levels = np.array([self._positions[index] for index in self.indices]) @ self._normal
        return [] if is_even(levels) else [_NEARLY_EVEN]

    def __contains__(self, index: int) -> bool:
        return index in self._positions

    def position(self, index: int) -> np.ndarray:
        return self._positions[index]

    def locate(self, piece: Scan) -> int:
        """The slice's number. Raises, and changes nothing, if it does not fit."""
        self._check_alike(piece)
        if not self._positions:
            return 0
        offset = piece.affine[:3, 3] - self._positions[0]
        step = self._step_towards(offset)
        index, error = self._nearest_place(offset, step)
        self._check_close(index, error, step)
        if index in self:
            raise ScanError("a slice at this position was already pushed")
        return index

    def add(self, index: int, piece: Scan) -> None:
        self._positions[index] = piece.affine[:3, 3]
        self.indices = range(min(index, self.indices.start), max(index + 1, self.indices.stop))

    def _check_alike(self, piece: Scan) -> None:
        if piece.voxels.shape[1:] != self.plane_shape:
            raise ScanError(f"the slice has {piece.voxels.shape[1:]} pixels, but the series has {self.plane_shape}")
        if (_identity(piece), piece.modality, piece.units) != (self._identity, self.modality, self.units):
            raise ScanError("the slice belongs to another series")
        if not share_plane_grid(_plane_grid(piece), self._grid):
            raise ScanError("the slice's orientation or pixel size differs from the series'")

    def _step_towards(self, offset: np.ndarray) -> np.ndarray:
        """The series' step. Until there are two slices, the new one's offset is all that shows a gantry's tilt."""
        rise, distance = float(offset @ self._normal), float(np.linalg.norm(offset))
        if len(self.indices) > 1 or abs(rise) <= math.cos(math.radians(MAX_TILT_DEGREES)) * distance:
            return self.step
        forwards = _unit(offset) * np.sign(rise * (self.step @ self._normal))
        # Vendors state the spacing across the slices, or along the table.
        steps = (forwards * self._slice_mm * distance / abs(rise), forwards * self._slice_mm)
        return min(steps, key=lambda step: np.linalg.norm(self._nearest_place(offset, step)[1]))

    def _nearest_place(self, offset: np.ndarray, step: np.ndarray) -> tuple[int, np.ndarray]:
        """Its number, and the way from it to the slice."""
        index = round(float(offset @ self._normal / (step @ self._normal)))
        return index, offset - index * step

    def _check_close(self, index: int, error: np.ndarray, step: np.ndarray) -> None:
        steps_off = error @ self._normal / (step @ self._normal)
        along, sideways = np.linalg.norm(steps_off * step), np.linalg.norm(error - steps_off * step)
        rounding = HEADER_ROUNDING_MM * abs(index) / len(self.indices)  # It adds up beyond the known slices.
        is_close = along <= MOST_STEP_ERROR * self._slice_mm + rounding and sideways <= self._sideways_mm + rounding
        if not is_close or np.linalg.norm(index * step) > MAX_EXTENT_MM:
            raise ScanError(
                f"the slice lies {np.linalg.norm(error):.2f} mm off the series' even {self._slice_mm:g} mm steps,"
                " or far beyond it; if that spacing is wrong, start a stream with slice_mm"
            )


def _unit(vector: np.ndarray) -> np.ndarray:
    return vector / np.linalg.norm(vector)


def _plane_grid(piece: Scan) -> tuple[float, ...]:
    return (*_unit(piece.affine[:3, 0]), *_unit(piece.affine[:3, 1]), *piece.spacing[:2])


def _identity(piece: Scan) -> tuple[str, str] | None:
    if not isinstance(piece.header, DicomHeader):
        return None
    from runtime.readers.dicom.identity import frame_of_reference, series_identity

    tags = piece.header.frames[0].instance
    return series_identity(tags), frame_of_reference(tags)


def _stated_spacing(piece: Scan) -> float:
    if not isinstance(piece.header, DicomHeader):
        return piece.spacing[2]
    from runtime.readers.dicom.frames import stated_mm

    frame = piece.header.frames[0]
    for keyword in ("SpacingBetweenSlices", "SliceThickness"):
        if millimetres := stated_mm(frame.instance, frame.number, keyword):
            return millimetres
    raise ScanError("the slice does not state its spacing; start the stream with slice_mm")
