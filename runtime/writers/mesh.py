"""The mask's surface as a closed, smoothed binary STL in LPS millimetres."""

import struct

import numpy as np
from scipy import sparse
from skimage.measure import marching_cubes

from runtime.segmentation import Segmentation
from runtime.support.files import PathLike, atomic_output

# 3D Slicer reads the coordinate system from this text.
STL_HEADER = b"slabseg surface in mm. SPACE=LPS"
STL_TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])
# Taubin's pairs of steps, in and then slightly further out, smooth without shrinking.
SMOOTHING_STEPS = (0.63, -0.65) * 15
# In voxels. Under a half, so that thin walls and specks never collapse.
MAX_SHIFT = 0.4


def write_mesh(result: Segmentation, path: PathLike) -> None:
    with atomic_output(path, result.scan.files) as partial, partial.open("wb") as file:
        triangles = _triangles(result)
        file.write(struct.pack("<80sI", STL_HEADER, len(triangles)))
        file.write(triangles.data)


def _triangles(result: Segmentation) -> np.ndarray:
    box, affine = result.box, result.scan.affine
    if box is None:
        return np.zeros(0, STL_TRIANGLE)
    # The border of background closes the surface where the mask meets the scan's edge.
    vertices, faces, _, _ = marching_cubes(np.pad(result.mask[box] > 0, 1), 0.5, method="lorensen")
    indices = _smoothed(vertices, faces) + np.array([axis.start - 1 for axis in box])
    points = (indices[:, ::-1] @ affine[:3, :3].T + affine[:3, 3]).astype(np.float32)
    corners = points[faces if np.linalg.det(affine) > 0 else faces[:, ::-1]]
    normals = np.cross(corners[:, 1] - corners[:, 0], corners[:, 2] - corners[:, 0])
    triangles = np.zeros(len(faces), STL_TRIANGLE)
    triangles["corners"] = corners
    triangles["normal"] = normals / np.linalg.norm(normals, axis=1, keepdims=True).clip(min=np.finfo(np.float32).tiny)
    return triangles


def _smoothed(vertices: np.ndarray, faces: np.ndarray) -> np.ndarray:
    # On a closed surface each neighbour follows a vertex in exactly one face.
    starts, ends = faces.ravel(), np.roll(faces, 1, axis=1).ravel()
    weights = (1 / np.bincount(starts)).astype(np.float32)[starts]
    neighbour_mean = sparse.csr_array((weights, (starts, ends)), shape=(len(vertices),) * 2)
    moved = vertices.copy()
    for step in SMOOTHING_STEPS:
        moved += step * (neighbour_mean @ moved - moved)
    return moved.clip(vertices - MAX_SHIFT, vertices + MAX_SHIFT)
