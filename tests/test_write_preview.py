"""The preview, measured in its pixels."""

import io
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image, ImageDraw
from scipy import ndimage

from runtime import Caveat, Scan
from runtime.writers.labels import describe
from runtime.writers.preview import draw_planes
from tests.many_labels import labelled_result
from tests.phantoms import ORIENTATIONS, restored_scan, threshold_result

ORANGE = describe({1: "bright"})[1].colour
SPACING = np.diag([1.0, 2.0, 4.0, 1.0])


def block(organ=90, body=40):
    """A body 80 x 60 x 120 mm, with an organ 20 x 16 x 24 mm at its left, front and top."""
    voxels = np.full((30, 30, 80), body, np.int16)
    voxels[21:27, 3:11, 54:74] = organ
    voxels[:2] = -1000
    return voxels


def whole_preview(result):
    return np.array(Image.open(io.BytesIO(result.to_bytes("preview"))))


def preview(scan, **spec):
    """The rows of the picture that hold the three planes."""
    result, drawn = threshold_result(scan, **spec), []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "runtime.writers.preview.draw_planes", lambda *given: drawn.append(draw_planes(*given)) or drawn[0]
        )
        whole, planes = whole_preview(result), np.array(drawn[0])
    height, width, _ = planes.shape
    assert any(np.array_equal(whole[top : top + height, :width], planes) for top in range(0, 200, 24))
    return planes


def boxes(found):
    """The bounding boxes of shapes larger than a letter, from left to right."""
    large = [box for box in ndimage.find_objects(ndimage.label(found)[0]) if min(found[box].shape) > 30]
    return sorted(large, key=lambda box: box[1].start)


def outlines(picture, label="bright"):
    return boxes((picture == describe({1: label})[1].colour).all(axis=2))


def test_planes_have_true_aspect_and_the_radiological_convention():
    picture = preview(Scan(block(), SPACING, "CT"))
    panels = boxes(picture.any(axis=2))
    pixels_per_mm = (panels[0][1].stop - panels[0][1].start) / 80
    # Millimetres from each panel's corner to the organ's top, bottom, left and right.
    expected = {"axial": (6, 22, 54, 74), "coronal": (12, 36, 54, 74), "sagittal": (12, 36, 6, 22)}
    for panel, (rows, columns), edges in zip(panels, outlines(picture), expected.values(), strict=True):
        corner = np.repeat([panel[0].start, panel[1].start], 2)
        measured = ([rows.start, rows.stop, columns.start, columns.stop] - corner) / pixels_per_mm
        np.testing.assert_allclose(measured, edges, atol=0.5)


def test_each_side_of_each_plane_is_marked(monkeypatch):
    written = []
    monkeypatch.setattr("PIL.ImageDraw.ImageDraw.text", lambda _, place, text, *style: written.append((*place, text)))
    preview(Scan(block(), SPACING))
    letters = [entry for entry in written if len(entry[2]) == 1]
    assert "".join(text for *_, text in sorted(letters)) == "RAPL" + "RSIL" + "ASIP"


def test_storage_order_does_not_change_the_picture():
    scan = Scan(block(), SPACING)
    upright = whole_preview(threshold_result(scan))
    for order, flips in ORIENTATIONS[3::5]:
        np.testing.assert_array_equal(whole_preview(threshold_result(restored_scan(scan, order, flips))), upright)


def test_a_tilted_gantry_is_drawn_at_its_angle():
    affine = SPACING.copy()
    affine[1:3, 1] = 2 * np.cos(0.3), 2 * np.sin(0.3)
    picture = preview(Scan(block(), affine, "CT"))
    outline = (picture[outlines(picture)[2]] == ORANGE).all(axis=2)
    tops = outline.argmax(axis=0)[10:-10]
    assert np.polyfit(range(len(tops)), tops, 1)[0] == pytest.approx(-np.tan(0.3), abs=0.02)


@pytest.mark.parametrize(
    ("label", "organ", "black", "white"),
    [("liver", 90, -160, 240), ("brain", 60, 0, 80), ("vertebrae", 700, -500, 1300)],
)
def test_a_ct_is_windowed_for_its_organ(label, organ, black, white):
    picture = preview(Scan(block(organ), SPACING, "CT"), labels=(label,))
    assert np.median(picture[outlines(picture, label)[0]]) == pytest.approx(
        255 * (organ - black) / (white - black), abs=1
    )


def test_an_empty_mask_shows_the_middle_of_the_scan():
    picture = preview(Scan(block(organ=40), SPACING, "CT"))
    assert len(boxes(picture.any(axis=2))) == 3
    assert np.ptp(picture, axis=2).max() == 0


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [0, np.nan, 100])
def test_a_blank_single_slice_still_gives_a_picture(value):
    picture = preview(Scan(np.full((1, 40, 30), value, np.float32), np.eye(4)))
    assert len(outlines(picture)) == (value > 50)


@pytest.fixture
def written(monkeypatch):
    """Each text that is drawn, and its font."""
    texts, draw = {}, ImageDraw.ImageDraw.text

    def spy(self, place, text, colour, font, anchor):
        texts[text] = font
        draw(self, place, text, colour, font, anchor)

    monkeypatch.setattr(ImageDraw.ImageDraw, "text", spy)
    return texts


def test_the_strip_runs_from_above_the_mask_to_below_it(written):
    voxels = np.zeros((60, 50, 100), np.int16)
    voxels[10:50, 10:40, 20:80] = 90
    picture = whole_preview(threshold_result(Scan(voxels, SPACING, "CT")))
    depths = [int(text[:-3]) for text in written if text.endswith(" mm")][1:]
    assert len(depths) == 12 and depths[0] < 0 and depths[-1] >= 160 and max(np.diff(depths)) <= 16
    assert len(outlines(picture)) == 3 + 10


def test_the_legend_has_the_labels_that_were_found_and_warnings_are_whole(written):
    names = {value: f"organ_{value}" for value in range(1, 118)}
    mask = np.pad(np.arange(1, 61).reshape(3, 4, 5), 1)
    warning = Caveat("odd", "very " * 200 + "odd")
    result = labelled_result(Scan(mask, np.diag([10, 10, 10, 1])), mask, names)
    width = whole_preview(replace(result, warnings=[*result.warnings, warning])).shape[1]
    assert [text for text in written if "mL" in text] == [f"organ_{value}: 1.0 mL" for value in range(1, 61)]
    assert sum("[absent]" in text for text in written) == 1
    assert any(text.endswith("very odd") for text in written)
    assert all(font.getlength(text) < width for text, font in written.items())


@pytest.mark.parametrize(
    ("name", "shown"), [("Läsion", "Läsion"), ("печень", "печень"), ("肝脏", "GanZang"), ("a\x1b[2J\nb", "a [2J b")]
)
def test_a_name_is_drawn_in_a_font_that_has_it_or_is_spelled(written, monkeypatch, name, shown):
    matplotlib = pytest.importorskip("matplotlib")
    font = f"{matplotlib.get_data_path()}/fonts/ttf/DejaVuSans.ttf"
    monkeypatch.setattr("runtime.writers.preview.lettering.SYSTEM_FONTS", ("absent.ttf", font))
    whole_preview(labelled_result(Scan(block(), SPACING), block() > 50, {1: name}))
    assert f"{shown}: 7.7 mL" in written


def test_a_model_that_also_knows_the_brain_shows_a_liver_as_soft_tissue(written):
    whole_preview(labelled_result(Scan(block(), SPACING, "CT"), block() > 50, {1: "liver", 2: "brain"}))
    assert any(text.startswith("Window 400, level 40 HU") for text in written)
