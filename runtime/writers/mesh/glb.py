"""Binary glTF 2.0, with a named and coloured mesh for each label."""

import json
import struct
from collections.abc import Iterable
from typing import Any, BinaryIO

import numpy as np

from runtime.support import software
from runtime.writers.label_table import Colour
from runtime.writers.mesh.surface import Part, vertex_normals

FLOAT, UNSIGNED_INT, VERTEX_BUFFER, INDEX_BUFFER = 5126, 5125, 34962, 34963
# From LPS millimetres to glTF's metres, with the head up and the face to the viewer. Column by column.
UPRIGHT = [0.001, 0, 0, 0, 0, 0, -0.001, 0, 0, 0.001, 0, 0, 0, 0, 0, 1]


def write_glb(file: BinaryIO, parts: Iterable[Part], *, title: str, remarks: list[str]) -> None:
    arrays: list[np.ndarray] = []
    nodes, meshes, materials = [], [], []
    for index, (name, colour, (points, faces)) in enumerate(parts):
        arrays += [points.astype("<f4"), vertex_normals(points, faces).astype("<f4"), faces.astype("<u4").ravel()]
        attributes = {"POSITION": 3 * index, "NORMAL": 3 * index + 1}
        primitive = {"attributes": attributes, "indices": 3 * index + 2, "material": index}
        nodes.append({"name": name, "mesh": index})
        meshes.append({"name": name, "primitives": [primitive]})
        materials.append({"name": name, "pbrMetallicRoughness": _matt(colour)})
    offsets = np.cumsum([0, *(array.nbytes for array in arrays)]).tolist()
    document = {
        "asset": {"version": "2.0", "generator": f"{software.NAME} {software.VERSION}", "extras": {"caveats": remarks}},
        "scene": 0,
        "scenes": [{"name": title, "nodes": [len(nodes)]}],
        "nodes": [*nodes, _without_empty({"name": title, "matrix": UPRIGHT, "children": list(range(len(nodes)))})],
        "meshes": meshes,
        "materials": materials,
        "accessors": [_accessor(index, array) for index, array in enumerate(arrays)],
        "bufferViews": [_view(offset, array) for offset, array in zip(offsets, arrays, strict=False)],
        "buffers": [{"byteLength": offsets[-1]}] if arrays else [],
    }
    text = json.dumps(_without_empty(document)).encode()
    text += b" " * (-len(text) % 4)
    head = (
        struct.pack("<I4s", len(text), b"JSON") + text + (struct.pack("<I4s", offsets[-1], b"BIN") if arrays else b"")
    )
    file.write(struct.pack("<4sII", b"glTF", 2, 12 + len(head) + offsets[-1]) + head)
    for array in arrays:
        file.write(array.tobytes())


def _without_empty(entries: dict[str, Any]) -> dict[str, Any]:
    """glTF allows no empty list."""
    return {key: value for key, value in entries.items() if value != []}


def _matt(colour: Colour) -> dict[str, Any]:
    """glTF's colours are linear in light, where ours are sRGB."""
    shares = np.divide(colour, 255)
    linear = np.where(shares <= 0.04045, shares / 12.92, ((shares + 0.055) / 1.055) ** 2.4)
    return {"baseColorFactor": [*linear.clip(0, 1).tolist(), 1.0], "metallicFactor": 0.0, "roughnessFactor": 0.7}


def _accessor(index: int, array: np.ndarray) -> dict[str, Any]:
    common = {"bufferView": index, "count": len(array)}
    if array.ndim == 1:
        return common | {"componentType": UNSIGNED_INT, "type": "SCALAR"}
    bounds = {"min": array.min(axis=0).tolist(), "max": array.max(axis=0).tolist()}
    return common | {"componentType": FLOAT, "type": "VEC3"} | bounds


def _view(offset: int, array: np.ndarray) -> dict[str, int]:
    target = INDEX_BUFFER if array.ndim == 1 else VERTEX_BUFFER
    return {"buffer": 0, "byteOffset": offset, "byteLength": array.nbytes, "target": target}
