"""One picture to judge a mask by: its warnings, three planes, a strip of slices through all of it, and a legend."""

from typing import BinaryIO

from PIL import Image, ImageDraw
from PIL.PngImagePlugin import PngInfo

from runtime.writers.findings import Findings
from runtime.writers.preview.lettering import Lettering
from runtime.writers.preview.planes import VIEWS, Plane, Upright, Window, choose_window, render

LONGEST_SIDE, NARROWEST_PANEL, NARROWEST_PICTURE = 560, 120, 1000
MARGIN, LINE, GAP, SWATCH, LONGEST_NAME = 28, 24, 4, 12, 64
STRIP_COLUMNS, STRIP_ROWS = 6, 2
SCALE_BARS_MM = (1000, 500, 200, 100, 50, 20, 10, 5, 2, 1)
TEXT, WARNING, ALARM = (235, 235, 235), (255, 205, 80), (160, 0, 0)


def write_preview(result: Findings, file: BinaryIO, _: str) -> None:
    notes = PngInfo()
    if result.caveats:
        notes.add_text("Warning", "\n".join(result.caveat_lines))
    draw_preview(result).save(file, "PNG", compress_level=3, pnginfo=notes)


def draw_preview(result: Findings) -> Image.Image:
    upright, lettering = Upright(result), Lettering()
    planes = [upright.fullest(view) for view in VIEWS]
    window = choose_window(result, planes)
    panels = draw_planes(result, planes, window, lettering)
    width = max(panels.width, NARROWEST_PICTURE)
    bands = [
        _warnings(result, width, lettering),
        panels,
        draw_strip(result, upright.strip(STRIP_COLUMNS * STRIP_ROWS), window, width, lettering),
        _legend(result, window, width, lettering),
    ]
    picture, top = Image.new("RGB", (width, sum(band.height for band in bands))), 0
    for band in bands:
        picture.paste(band, (0, top))
        top += band.height
    return picture


def _warnings(result: Findings, width: int, lettering: Lettering) -> Image.Image:
    texts = [*result.caveat_lines, *filter(None, [result.options.note])]
    lines = [line for text in texts for line in lettering.lines(text, width - 2 * MARGIN)]
    band = Image.new("RGB", (width, LINE * (len(lines) + 1) if lines else 0), ALARM if result.reasons else 0)
    for row, (text, font) in enumerate(lines, start=1):
        ImageDraw.Draw(band).text((MARGIN, LINE * row), text, TEXT if result.reasons else WARNING, font, "lm")
    return band


def draw_planes(result: Findings, planes: list[Plane], window: Window, lettering: Lettering) -> Image.Image:
    pixels_per_mm = LONGEST_SIDE / max(plane.extent_mm.max() for plane in planes)
    pictures = [render(plane, window, pixels_per_mm, result.labels) for plane in planes]
    widths = [max(picture.width, NARROWEST_PANEL) + 2 * MARGIN for picture in pictures]
    height = max(picture.height for picture in pictures) + 2 * MARGIN
    band, font = Image.new("RGB", (sum(widths), height + 2 * LINE)), lettering.plain
    draw = ImageDraw.Draw(band)
    for index, (view, picture) in enumerate(zip(VIEWS, pictures, strict=True)):
        x, y = sum(widths[:index]) + widths[index] // 2, LINE + height // 2
        band.paste(picture, (x - picture.width // 2, y - picture.height // 2))
        draw.text((x, LINE * 2 // 3), view.title, TEXT, font, "mm")
        dx, dy = (picture.width + MARGIN) // 2, (picture.height + MARGIN) // 2
        for side, place in zip(view.sides, [(x, y - dy), (x, y + dy), (x - dx, y), (x + dx, y)], strict=True):
            draw.text(place, side, TEXT, font, "mm")

    y = height + LINE * 3 // 2
    bar_mm = next((mm for mm in SCALE_BARS_MM if mm * pixels_per_mm <= LONGEST_SIDE / 3), 1)
    bar_end = MARGIN + round(bar_mm * pixels_per_mm)
    draw.line([(MARGIN, y), (bar_end, y)], TEXT, 3)
    draw.text((bar_end + 8, y), f"{bar_mm} mm", TEXT, font, "lm")
    return band


def draw_strip(
    result: Findings, slices: list[tuple[float, Plane]], window: Window, width: int, lettering: Lettering
) -> Image.Image:
    pitch = (width - 2 * MARGIN + GAP) // STRIP_COLUMNS
    pixels_per_mm = (pitch - GAP) / slices[0][1].extent_mm.max()
    tiles = [render(plane, window, pixels_per_mm, result.labels) for _, plane in slices]
    row_height, rows = tiles[0].height + LINE + GAP, -(-len(tiles) // STRIP_COLUMNS)
    band = Image.new("RGB", (width, 3 * LINE // 2 + rows * row_height))
    draw = ImageDraw.Draw(band)
    title = f"Axial slices, by their distance below the top of the {'mask' if result.found else 'scan'}"
    draw.text((MARGIN, LINE * 3 // 4), title, TEXT, lettering.plain, "lm")
    for index, ((depth_mm, _), tile) in enumerate(zip(slices, tiles, strict=True)):
        row, column = divmod(index, STRIP_COLUMNS)
        x, y = MARGIN + column * pitch, 3 * LINE // 2 + row * row_height
        band.paste(tile, (x, y))
        place = x + tile.width // 2, y + tile.height + LINE // 2
        draw.text(place, f"{round(depth_mm)} mm", TEXT, lettering.plain, "mm")
    return band


def _legend(result: Findings, window: Window, width: int, lettering: Lettering) -> Image.Image:
    volumes, (low, high) = result.volumes_ml, window
    entries = [
        lettering.choose(f"{organ.name[:LONGEST_NAME]}: {volumes[organ.name]:,.1f} mL{', cut off' * organ.cut_off}")
        for organ in result.found
    ]
    pitch = round(max((font.getlength(text) for text, font in entries), default=0)) + SWATCH + MARGIN
    rows = -(-len(entries) // max((width - MARGIN) // pitch, 1))
    facts = f"Window {high - low:.4g}, level {(low + high) / 2:.4g}{' HU' * result.is_ct}. Model: {result.model_name}"
    footer, footer_font = lettering.choose(facts if entries else f"Nothing was found. {facts}")
    band = Image.new("RGB", (width, LINE * (rows + 2)))
    draw = ImageDraw.Draw(band)
    for index, (organ, (text, font)) in enumerate(zip(result.found, entries, strict=True)):
        column, row = divmod(index, rows)
        x, y = MARGIN + column * pitch, LINE * row + LINE * 3 // 4
        draw.rectangle([x, y - SWATCH // 2, x + SWATCH, y + SWATCH // 2], result.labels[organ.value].colour)
        draw.text((x + SWATCH + 2 * GAP, y), text, TEXT, font, "lm")
    draw.text((MARGIN, LINE * (rows + 1)), footer, TEXT, footer_font, "lm")
    return band
