"""Grey levels as the picture that a modulator's panel shows."""

import io
import re
from dataclasses import dataclass

import imagecodecs
import numpy as np
from PIL import Image

from optisim.errors import OptisimError
from optisim.settings import Settings, setting

SUFFIXES = (".png", ".bmp")
LONGEST_SIDE = 16384


@dataclass(frozen=True, kw_only=True)
class Panel(Settings):
    """A modulator's picture (.png or .bmp)"""

    panel: str = setting("", "WIDTHxHEIGHT of the whole panel in pixels; those around the design are grey level 0")
    place: tuple[int, ...] = setting((), "column and row of the design's top left pixel, if not centred", at_least=0)
    binning: int = setting(1, "pixels along each side of an aperture or a cell", at_least=1, at_most=LONGEST_SIDE)
    bits: int = setting(0, "of a grey level, from 8 to 16; 0 is the look-up table's, or 8", at_least=0, at_most=16)

    def check(self) -> None:
        if self.panel and not (self.shape and 0 < min(self.shape) <= max(self.shape) <= LONGEST_SIDE):
            raise OptisimError(
                f"panel must be WIDTHxHEIGHT, such as 1920x1080, and at most {LONGEST_SIDE} a side, not {self.panel!r}"
            )
        if self.place and (len(self.place) != 2 or not self.panel):
            raise OptisimError("place takes a column and a row, and goes with panel")
        if 0 < self.bits < 8:
            raise OptisimError(f"a picture has 8 bits or more, not {self.bits}: for fewer steps, set levels")

    @property
    def shape(self) -> tuple[int, ...]:
        """Rows and columns, or nothing."""
        found = re.fullmatch(r"\s*(\d{1,9})\s*[xX×*,]\s*(\d{1,9})\s*", self.panel)
        return (int(found[2]), int(found[1])) if found else ()

    def depth(self, table_bits: int = 0) -> int:
        """The bits of a grey level, beside a look-up table of so many if there is one."""
        if 0 < self.bits < table_bits:
            raise OptisimError(f"the look-up table's grey levels need {table_bits} bits, not {self.bits}")
        return self.bits or table_bits or 8

    def encode(self, grey: np.ndarray, bits: int, suffix: str) -> bytes:
        """A file of grey levels by (row, column) or (row, column, colour). Over 8 bits, they stand unscaled in 16."""
        if suffix == ".bmp" and bits > 8:
            raise OptisimError(f"a .bmp file holds 8 bits, not {bits}: export a .png")
        size = np.multiply(grey.shape[:2], self.binning)
        shape = self.shape or np.minimum(size, LONGEST_SIDE)
        top, left = corner = self.place[::-1] or np.maximum(shape - size, 0) // 2
        if np.any(corner + size > shape):
            raise OptisimError(
                f"the design's {size[1]}x{size[0]} pixels, from column {left} and row {top}, do not fit on a panel of "
                f"{shape[1]}x{shape[0]}"
            )
        picture = np.zeros((*shape, *grey.shape[2:]), np.uint8 if bits == 8 else np.uint16)
        binned = grey.astype(picture.dtype).repeat(self.binning, 0).repeat(self.binning, 1)
        picture[top : top + size[0], left : left + size[1]] = binned
        if suffix == ".png":
            return bytes(imagecodecs.png_encode(picture))
        Image.fromarray(picture).save(file := io.BytesIO(), "BMP")
        return file.getvalue()
