"""How a label looks, the same in every output."""

import colorsys

GOLDEN_TURN = 0.381966


def label_colour(value: int) -> tuple[int, int, int]:
    """Bright on grey, and far in hue from the labels next to it."""
    red, green, blue = colorsys.hsv_to_rgb((0.08 + (value - 1) * GOLDEN_TURN) % 1, 0.85, 1)
    return round(red * 255), round(green * 255), round(blue * 255)
