"""Text in any script: in a font of this computer that has its letters, or else spelled in ASCII, never as boxes."""

import unicodedata
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property

from anyascii import anyascii
from PIL import ImageFont

FONT_SIZE = 16
# Pillow looks for each in the system's font folders: Linux's, then those of Windows, then macOS's.
SYSTEM_FONTS = (
    *("DejaVuSans.ttf", "NotoSans-Regular.ttf", "NotoSansCJK-Regular.ttc", "wqy-microhei.ttc"),
    *("segoeui.ttf", "msyh.ttc", "YuGothR.ttc", "malgun.ttf"),
    "Arial Unicode.ttf",
)
# No font has this one, so it shows what a font draws for a letter that it lacks.
NO_LETTER = "\U0010ffff"
Font = ImageFont.FreeTypeFont | ImageFont.ImageFont


class Lettering:
    """For one picture: threads cannot share a font."""

    def __init__(self) -> None:
        self.plain = ImageFont.load_default(FONT_SIZE)

    def choose(self, text: str) -> tuple[str, Font]:
        """The text as it will be drawn, and its font."""
        text = "".join(letter if letter.isprintable() else " " for letter in unicodedata.normalize("NFC", text))
        # Pillow alone would set Arabic and Hebrew backwards.
        if not text.isascii() and not any(unicodedata.bidirectional(letter) in ("R", "AL") for letter in text):
            for font in self._system_fonts:
                if _has_all(font, text):
                    return text, font
        return "".join(anyascii(letter) or ascii(letter)[1:-1] for letter in text), self.plain

    def lines(self, text: str, width: float) -> Iterator[tuple[str, Font]]:
        """The text, broken at spaces to fit, or anywhere if it has none."""
        rest, font = self.choose(text)
        while rest:
            end = min(len(rest), int(width))
            while end > 1 and (length := font.getlength(rest[:end])) > width:
                end = max(1, min(end - 1, int(end * width / length)))
            if end < len(rest) and " " in rest[1:end]:
                end = rest.rindex(" ", 1, end)
            yield rest[:end], font
            rest = rest[end:].lstrip()

    @cached_property
    def _system_fonts(self) -> list[ImageFont.FreeTypeFont]:
        fonts = []
        for name in SYSTEM_FONTS:
            with suppress(OSError):
                fonts.append(ImageFont.truetype(name, FONT_SIZE))
        return fonts


def _has_all(font: ImageFont.FreeTypeFont, text: str) -> bool:
    box = bytes(font.getmask(NO_LETTER))
    return all(bytes(font.getmask(letter)) != box for letter in set(text) - {" "})
