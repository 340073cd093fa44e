"""A PNG of three planes through the organ, as a radiologist reads them."""

from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from runtime.scan.axes import nearest_axes
from runtime.segmentation import Segmentation
from runtime.support.files import PathLike, atomic_output
from runtime.writers.labels import label_colour

LONGEST_SIDE, MARGIN, LINE, FONT_SIZE, NARROWEST_PANEL = 560, 28, 24, 16, 120
TEXT = (235, 235, 235)
# Hounsfield units from black to white.
BRAIN_WINDOW, SOFT_TISSUE_WINDOW, BONE_WINDOW = (0.0, 80.0), (-160.0, 240.0), (-500.0, 1300.0)
BONE_HU = 300
SCALE_BARS_MM = (1000, 500, 200, 100, 50, 20, 10, 5, 2, 1)
S, P, L = range(3)


class View(NamedTuple):
    """The patient's axes through, down and across the picture, and the sides at its top, bottom, left and right."""

    title: str
    through: int
    down: int
    across: int
    sides: str


VIEWS = (View("Axial", S, P, L, "APRL"), View("Coronal", P, S, L, "SIRL"), View("Sagittal", L, S, P, "SIAP"))


class Plane(NamedTuple):
    """One slice as it is shown. `to_mm` takes a step of (columns, rows) to millimetres across and down."""

    view: View
    voxels: np.ndarray
    mask: np.ndarray
    to_mm: np.ndarray

    @property
    def extent_mm(self) -> np.ndarray:
        return np.abs(self.to_mm) @ self.voxels.shape[::-1]


def write_preview(result: Segmentation, path: PathLike) -> None:
    with atomic_output(path, result.scan.files) as partial:
        _draw_preview(result).save(partial, "PNG", compress_level=3)


def _draw_preview(result: Segmentation) -> Image.Image:
    planes = [_cut_plane(result, view) for view in VIEWS]
    low, high = _window(result, planes)
    pixels_per_mm = LONGEST_SIDE / max(plane.extent_mm.max() for plane in planes)
    pictures = [_render(plane, low, high, pixels_per_mm) for plane in planes]
    widths = [max(picture.width, NARROWEST_PANEL) + 2 * MARGIN for picture in pictures]
    height = max(picture.height for picture in pictures) + 2 * MARGIN
    font = ImageFont.load_default(FONT_SIZE)
    captions = _captions(result, low, high)
    column_width = round(max(font.getlength(text) for text, _ in captions)) + MARGIN
    width = max(sum(widths), column_width + MARGIN)
    columns = (width - MARGIN) // column_width

    canvas = Image.new("RGB", (width, height + LINE * (3 + -(-len(captions) // columns))))
    draw = ImageDraw.Draw(canvas)
    for index, (view, picture) in enumerate(zip(VIEWS, pictures, strict=True)):
        x, y = sum(widths[:index]) + widths[index] // 2, LINE + height // 2
        canvas.paste(picture, (x - picture.width // 2, y - picture.height // 2))
        draw.text((x, LINE * 2 // 3), view.title, TEXT, font, "mm")
        dx, dy = (picture.width + MARGIN) // 2, (picture.height + MARGIN) // 2
        for side, place in zip(view.sides, [(x, y - dy), (x, y + dy), (x - dx, y), (x + dx, y)], strict=True):
            draw.text(place, side, TEXT, font, "mm")

    y = height + LINE * 3 // 2
    bar_mm = next((mm for mm in SCALE_BARS_MM if mm * pixels_per_mm <= LONGEST_SIDE / 3), 1)
    bar_end = MARGIN + round(bar_mm * pixels_per_mm)
    draw.line([(MARGIN, y), (bar_end, y)], TEXT, 3)
    draw.text((bar_end + 8, y), f"{bar_mm} mm", TEXT, font, "lm")
    for index, (text, colour) in enumerate(captions):
        row, column = divmod(index, columns)
        draw.text((MARGIN + column * column_width, y + LINE * (row + 1)), text, colour, font, "lm")
    return canvas


def _cut_plane(result: Segmentation, view: View) -> Plane:
    """The stored slice nearest to this view that holds the most of the mask."""
    axes = nearest_axes(result.scan.affine)
    (through, _), (down, down_flipped), (across, across_flipped) = (axes[axis] for axis in view[1:4])
    box = result.box
    if box is None:
        index = result.mask.shape[through] // 2
    else:
        index = box[through].start + int(np.count_nonzero(result.mask[box], axis=(down, across)).argmax())
    # The head is at the top, so superior runs against the rows.
    row_step, column_step = -1 if down_flipped != (view.down == S) else 1, -1 if across_flipped else 1
    voxels, mask = (
        volume.transpose(through, down, across)[index, ::row_step, ::column_step]
        for volume in (result.scan.voxels, result.mask)
    )
    row_mm, column_mm = result.scan.affine[:3, 2 - down] * row_step, result.scan.affine[:3, 2 - across] * column_step
    height = np.linalg.norm(row_mm)
    # A tilted gantry makes the plane a parallelogram.
    to_mm = np.array([[np.linalg.norm(np.cross(column_mm, row_mm)), 0], [column_mm @ row_mm, height**2]]) / height
    return Plane(view, voxels.astype(np.float32), mask, to_mm)


def _window(result: Segmentation, planes: list[Plane]) -> tuple[float, float]:
    values = np.concatenate([plane.voxels[np.isfinite(plane.voxels)] for plane in planes])
    low, high = np.percentile(values, (0.5, 99.5)).tolist() if values.size else (0, 0)
    if result.is_ct:
        inside = np.concatenate([plane.voxels[plane.mask > 0] for plane in planes])
        bony = np.count_nonzero(inside > BONE_HU) > inside.size / 10
        black, high = BRAIN_WINDOW if "brain" in result.volumes_ml else BONE_WINDOW if bony else SOFT_TISSUE_WINDOW
        # A CT that was clipped to a narrower window would show its air as grey.
        low = max(low, black) if low < (black + high) / 2 else black
    return low, high if high > low else low + max(abs(low), 1)


def _render(plane: Plane, low: float, high: float, pixels_per_mm: float) -> Image.Image:
    size = np.maximum(np.rint(plane.extent_mm * pixels_per_mm), 1).astype(int)
    to_voxels = np.linalg.inv(plane.to_mm * pixels_per_mm)
    shift = (plane.voxels.shape[::-1] - to_voxels @ size) / 2
    coefficients = np.column_stack([to_voxels, shift]).ravel().tolist()

    def shown(fractions: np.ndarray) -> Image.Image:
        image = Image.fromarray(np.rint(fractions * 255.0).astype(np.uint8))
        return image.transform(tuple(size.tolist()), Image.Transform.AFFINE, coefficients, Image.Resampling.BILINEAR)

    picture = np.array(shown(np.nan_to_num((plane.voxels - low) / (high - low)).clip(0, 1)).convert("RGB"))
    for value in np.unique(plane.mask[plane.mask > 0]).tolist():
        picture[_outline(np.asarray(shown(plane.mask == value)) > 127)] = label_colour(value)
    return Image.fromarray(picture)


def _outline(inside: np.ndarray) -> np.ndarray:
    padded = np.pad(inside, 1)
    rows = padded[:-2] & padded[1:-1] & padded[2:]
    return inside & ~(rows[:, :-2] & rows[:, 1:-1] & rows[:, 2:])


def _captions(result: Segmentation, low: float, high: float) -> list[tuple[str, tuple[int, int, int]]]:
    volumes = result.volumes_ml
    captions = [
        (f"{organ.name}: {volumes[organ.name]:,.1f} mL{', cut off' * organ.cut_off}", label_colour(organ.value))
        for organ in result.organs
        if organ.voxels
    ] or [("Nothing was found", TEXT)]
    window = f"Window {high - low:.4g}, level {(low + high) / 2:.4g}{' HU' * result.is_ct}"
    return [*captions, (window, TEXT), (f"Model: {result.model_name}", TEXT)]
