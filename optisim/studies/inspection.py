"""What is understood of a lab's file, before anything is trained with it."""

from pathlib import Path

from optisim.data.atoms import Atoms
from optisim.data.luts import PhaseLut, TransmissionLut
from optisim.data.materials import Material
from optisim.data.spectra import MeasuredSpectrum
from optisim.errors import unknown
from optisim.measurement import Measurement
from optisim.output.figures import png_bytes
from optisim.output.files import check_target, write_bytes

KINDS: dict[str, type[Measurement]] = {
    "spectrum": MeasuredSpectrum,
    "material": Material,
    "atoms": Atoms,
    "lut": PhaseLut,
    "transmission-lut": TransmissionLut,
}


def inspect_file(
    kind: str, file: str, to: Path | None = None, *, overwrite: bool = False, **options: str
) -> Measurement:
    """Read a file as training would, and draw it into `to` if that is given."""
    for option in options.keys() - KINDS[kind].options.keys():
        raise unknown(f"option of {kind}", option, KINDS[kind].options)
    if to:
        check_target(to, [".png"], overwrite)
    found = KINDS[kind].read(file, **options)
    if to:
        write_bytes(to, png_bytes(found.picture()), overwrite=overwrite)
    return found
