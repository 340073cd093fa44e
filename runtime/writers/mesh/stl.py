"""Binary STL, which holds one surface with no name or colour."""

import struct
from collections.abc import Iterator

import numpy as np

from runtime.writers.mesh.surface import Surface, face_normals, unit

# 3D Slicer reads the coordinate system from this text.
SPACE, HEADER_BYTES = " SPACE=LPS", 80
TITLE_BYTES = HEADER_BYTES - len(SPACE)
TRIANGLE = np.dtype([("normal", "<f4", 3), ("corners", "<f4", (3, 3)), ("attributes", "<u2")])
TRIANGLES_AT_ONCE = 2**16


def stl_parts(surface: Surface, title: str) -> Iterator[bytes]:
    yield struct.pack("<80sI", (title + SPACE).encode(), len(surface.faces))
    for start in range(0, len(surface.faces), TRIANGLES_AT_ONCE):
        faces = surface.faces[start : start + TRIANGLES_AT_ONCE]
        triangles = np.zeros(len(faces), TRIANGLE)
        triangles["corners"] = surface.points.take(faces, axis=0)
        triangles["normal"] = unit(face_normals(surface.points, faces))
        yield triangles.tobytes()
