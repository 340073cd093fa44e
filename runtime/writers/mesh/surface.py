"""A closed, smooth surface around some of a mask's voxels, which holds their volume.

Marching cubes gives a surface with a step at every slice. Each vertex may lie anywhere within its voxel without
contradicting the mask, so it is moved there to where the surface bends least. That turns terraces into slopes,
and keeps thin walls and specks.
"""

from typing import NamedTuple

import numpy as np
from scipy import sparse
from skimage.measure import marching_cubes

from runtime.writers.label_table import Colour

# Along an axis of voxels finer than this, a large shape is meshed on cells of two.
FINE_MM, LARGE_VOXELS = 1.0, 20_000
# So is any shape whose box has this many voxels, along all but an axis of thick slices.
HUGE_BOX, THICK = 2**23, 1.6
# Unless that would change its volume by this share, as it would a thin sheet's.
MAX_CHANGE = 0.2
# Just under a half: a cell that is exactly half full would put several vertices in one place.
LEVEL = 0.49
# In cells. Under a half, so that the two sides of a wall never meet.
MAX_SHIFT = 0.45
# For a small and a large shape in cells that are cubes, and the most for any.
SMOOTHING_STEPS, MAX_SMOOTHING_STEPS = (15, 40), 300
VOLUME_TOLERANCE, MAX_INFLATION, MAX_INFLATIONS = 1e-3, 0.25, 12


class Surface(NamedTuple):
    """`points` are float32 LPS millimetres. Each of the `faces` runs anticlockwise, seen from outside."""

    points: np.ndarray
    faces: np.ndarray


class Part(NamedTuple):
    name: str
    colour: Colour
    surface: Surface


def surface_of(mask: np.ndarray, box: tuple[slice, ...] | None, affine: np.ndarray, value: int | None) -> Surface:
    """Of the voxels in `box` that have this value, or with None, any label."""
    if box is None:
        return Surface(np.zeros((0, 3), np.float32), np.zeros((0, 3), np.int32))
    spacing = np.linalg.norm(affine[:3, :3], axis=0)[::-1]
    fine_mm = max(FINE_MM, THICK * spacing.min()) if mask[box].size > HUGE_BOX else FINE_MM
    shares, cell = _cells(mask[box], value, np.where(spacing < fine_mm, 2, 1))
    vertices, faces, _, _ = marching_cubes(shares, LEVEL, method="lorensen")
    faces = np.ascontiguousarray(faces[:, ::-1], np.int32)
    volume = float(shares.sum(dtype=np.float64))
    vertices = _smoothed(vertices, faces, _smoothing_steps(volume, spacing * cell, slice_mm=spacing.max()))
    vertices = _with_volume(vertices, faces, volume)
    indices = (vertices - 1) * cell + (cell - 1) / 2 + [axis.start for axis in box]
    points = (indices[:, ::-1] @ affine[:3, :3].T + affine[:3, 3]).astype(np.float32)
    # Going from (z, y, x) to (x, y, z) mirrors the surface, and so may the affine.
    return Surface(points, faces[:, ::-1] if np.linalg.det(affine) > 0 else faces)


def face_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    """Each is twice as long as its face is large."""
    first, second, third = (points.take(corners, axis=0) for corners in faces.T)
    return np.cross(second - first, third - first)


def vertex_normals(points: np.ndarray, faces: np.ndarray) -> np.ndarray:
    return unit(_sum_at_vertices(face_normals(points, faces), faces, len(points)))


def unit(vectors: np.ndarray) -> np.ndarray:
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)


def _cells(labels: np.ndarray, value: int | None, cell: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """How full each cell is, and the cells' size in voxels."""
    shares = _shares(labels, value, cell)
    volume = shares.sum(dtype=np.float64)
    is_small = volume * cell.prod() < LARGE_VOXELS
    if cell.prod() > 1 and (is_small or abs(np.count_nonzero(shares > LEVEL) - volume) > MAX_CHANGE * volume):
        return _cells(labels, value, np.ones(3, int))
    return shares, cell


def _shares(labels: np.ndarray, value: int | None, cell: np.ndarray) -> np.ndarray:
    """With a border of empty cells, which closes the surface where the mask meets the scan's edge."""
    counts = np.zeros(-(-np.array(labels.shape) // cell) + 2, np.uint8)
    for corner in np.ndindex(*cell):
        part = labels[tuple(slice(start, None, step) for start, step in zip(corner, cell, strict=True))]
        counts[tuple(slice(1, 1 + size) for size in part.shape)] += part > 0 if value is None else part == value
    return counts * np.float32(1 / cell.prod())


def _smoothing_steps(cells: float, cell_mm: np.ndarray, *, slice_mm: float) -> int:
    """A larger shape, or thicker slices, make wider terraces."""
    width = np.cbrt(cells * cell_mm.prod()) / cell_mm.min()
    return min(round(np.clip(width * 0.75, *SMOOTHING_STEPS) * slice_mm / cell_mm.min()), MAX_SMOOTHING_STEPS)


def _smoothed(vertices: np.ndarray, faces: np.ndarray, steps: int) -> np.ndarray:
    """Accelerated descent on the squared Laplacian, within MAX_SHIFT."""
    # On a closed surface each neighbour follows a vertex in exactly one face.
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    weights = (1 / np.bincount(starts)).astype(np.float32)[starts]
    neighbour_mean = sparse.csr_array((weights, (starts, ends)), shape=(len(vertices),) * 2)
    # Scaled so that no ripple can grow.
    laplacian = (sparse.eye_array(len(vertices), dtype=np.float32, format="csr") - neighbour_mean) * np.float32(0.6)
    low, high = vertices - MAX_SHIFT, vertices + MAX_SHIFT
    current = ahead = np.ascontiguousarray(vertices)
    for step in range(steps):
        moved = ahead - laplacian @ (laplacian @ ahead)
        np.minimum(np.maximum(moved, low, out=moved), high, out=moved)
        current, ahead = moved, moved + step / (step + 3) * (moved - current)
    return current


def _with_volume(vertices: np.ndarray, faces: np.ndarray, volume: float) -> np.ndarray:
    """Move the whole surface out or in, by a small part of a cell, until it holds this volume."""
    centre = vertices.mean(axis=0)
    vertices, directions = vertices - centre, None
    for _ in range(MAX_INFLATIONS):
        # How the volume changes as each vertex moves.
        gradient = _sum_at_vertices(face_normals(vertices, faces), faces, len(vertices)) / 6
        lacking = volume - (gradient * vertices).sum(dtype=np.float64) / 3
        if abs(lacking) <= VOLUME_TOLERANCE * volume:
            break
        directions = unit(gradient) if directions is None else directions
        distance = lacking / (gradient * directions).sum(dtype=np.float64)
        vertices = vertices + directions * np.float32(np.clip(distance, -MAX_INFLATION, MAX_INFLATION))
    return vertices + centre


def _sum_at_vertices(of_faces: np.ndarray, faces: np.ndarray, count: int) -> np.ndarray:
    corners = np.ones(faces.size, np.float32), faces.ravel(), np.arange(0, faces.size + 1, 3, dtype=np.int32)
    return sparse.csc_array(corners, shape=(count, len(faces))) @ of_faces
