"""The preview, measured in its pixels."""

import io

import numpy as np
import pytest
from PIL import Image
from scipy import ndimage

from runtime import Scan
from runtime.writers.labels import describe
from runtime.writers.preview import draw_planes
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
