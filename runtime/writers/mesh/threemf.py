"""3MF, for printing: one object of named and coloured parts, in millimetres."""

import zipfile
from collections.abc import Iterable, Iterator
from typing import BinaryIO
from xml.sax.saxutils import escape, quoteattr

import numpy as np

from runtime.writers.mesh.surface import Part

MODEL = "3D/3dmodel.model"
XML = '<?xml version="1.0" encoding="UTF-8"?>\n'
PACKAGE = {
    "[Content_Types].xml": (
        '<Types xmlns="http://schemas.openxmlformats.org/package/2006/content-types">'
        '<Default Extension="rels" ContentType="application/vnd.openxmlformats-package.relationships+xml"/>'
        '<Default Extension="model" ContentType="application/vnd.ms-package.3dmanufacturing-3dmodel+xml"/></Types>'
    ),
    "_rels/.rels": (
        '<Relationships xmlns="http://schemas.openxmlformats.org/package/2006/relationships">'
        f'<Relationship Id="model" Target="/{MODEL}"'
        ' Type="http://schemas.microsoft.com/3dmanufacturing/2013/01/3dmodel"/></Relationships>'
    ),
}
ROWS_AT_ONCE = 2**15


def write_3mf(file: BinaryIO, parts: Iterable[Part], *, title: str, remarks: list[str]) -> None:
    with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        for name, text in PACKAGE.items():
            archive.writestr(name, XML + text)
        with archive.open(MODEL, "w") as model:
            for text in _model(parts, title, remarks):
                model.write(text.encode())


def _model(parts: Iterable[Part], title: str, remarks: list[str]) -> Iterator[str]:
    yield f'{XML}<model unit="millimeter" xmlns="http://schemas.microsoft.com/3dmanufacturing/core/2015/02">'
    yield f'<metadata name="Title">{escape(_printable(title))}</metadata>'
    yield f'<metadata name="Description">{escape(_printable("; ".join(remarks)))}</metadata><resources>'
    components = []
    for index, (name, colour, (points, faces)) in enumerate(parts):
        material, mesh, quoted = 2 * index + 2, 2 * index + 3, quoteattr(_printable(name))
        base = f'<base name={quoted} displaycolor="#{bytes(colour).hex().upper()}"/>'
        yield f'<basematerials id="{material}">{base}</basematerials>'
        yield f'<object id="{mesh}" name={quoted} type="model" pid="{material}" pindex="0"><mesh><vertices>'
        yield from _rows('<vertex x="%.4f" y="%.4f" z="%.4f"/>\n', points)
        yield "</vertices><triangles>"
        yield from _rows('<triangle v1="%d" v2="%d" v3="%d"/>\n', faces)
        yield "</triangles></mesh></object>"
        components.append(f'<component objectid="{mesh}"/>')
    # As one object, the parts keep their places when a slicer arranges the print bed.
    if components:
        yield f'<object id="1" name={quoteattr(_printable(title))} type="model">'
        yield f"<components>{''.join(components)}</components></object>"
    yield "</resources><build>" + '<item objectid="1"/>' * bool(components) + "</build></model>"


def _rows(form: str, values: np.ndarray) -> Iterator[str]:
    for start in range(0, len(values), ROWS_AT_ONCE):
        rows = values[start : start + ROWS_AT_ONCE]
        yield form * len(rows) % tuple(rows.ravel().tolist())


def _printable(text: str) -> str:
    return "".join(letter if letter.isprintable() else " " for letter in text)
