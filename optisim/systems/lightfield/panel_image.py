"""A light field's controls as a picture to show on its panels."""

import io
from collections.abc import Mapping

import numpy as np
from PIL import Image

from optisim.errors import OptisimError


def png_bytes(design: Mapping[str, np.ndarray], levels: int) -> bytes:
    """Eight bits a cell, with a row of tiles for each layer and a tile for each panel."""
    if levels > 256:
        raise OptisimError(f"a PNG holds at most 256 drive levels, not {levels}")
    tiles = np.concatenate([np.concatenate(layer, axis=1) for layer in design["controls"]])
    file = io.BytesIO()
    Image.fromarray(np.rint(255 * tiles).astype(np.uint8)).save(file, "PNG")
    return file.getvalue()
