"""A metasurface as lithography masks: a layer for each thickness, binary etch masks, or pillars."""

import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from optisim.console import say
from optisim.errors import OptisimError
from optisim.layers.optics import Writer
from optisim.memory import require_memory
from optisim.settings import Settings, setting
from optisim.systems.metasurface import drawing
from optisim.systems.metasurface.drawing import CORNERS, Design
from optisim.systems.metasurface.layout import on_sites
from optisim.systems.metasurface.settings import MetasurfaceSettings

FINEST_UNIT_UM = 1e-4
USUAL_LEVELS, MOST_LEVELS = 8, 256
PILLAR_LAYER, PILLAR_MARKS_LAYER, MARKS_DATATYPE = 1, 100, 1
CIRCLE_POINTS = 64
# An alignment cross is this long at least, or this share of the surface's width. Its bars are a tenth of that.
MARK_UM, MARK_SHARE = 20.0, 0.03


@dataclass(frozen=True, kw_only=True)
class MaskRules(Settings):
    """Lithography masks (.gds)"""

    etch_masks: bool = setting(False, "draw log₂(levels) binary etch masks, in place of a layer for each level")
    min_feature_um: float = setting(0.02, "refuse a design with a narrower pillar or aperture", at_least=0)
    min_gap_um: float = setting(0.02, "refuse a design with a narrower gap between two", at_least=0)


def gds_writer(config: MetasurfaceSettings) -> Writer:
    return Writer(partial(_gds_bytes, config), config.phase_levels or USUAL_LEVELS * (not config.atoms), MaskRules)


def _gds_bytes(config: MetasurfaceSettings, design: Design, levels: int, rules: MaskRules) -> bytes:
    try:
        import gdstk
    except ImportError as error:
        raise OptisimError(".gds needs the fab extra: pip install '.[fab]' in the checkout") from error
    drawing.require_phases_alone(config, ".gds")
    if config.lut:
        raise OptisimError("a design with a lut is for a modulator: export a .png or a .bmp")
    if config.atoms and rules.etch_masks:
        raise OptisimError("pillars have one height, and so one mask: leave out etch_masks")
    if levels > MOST_LEVELS and not config.atoms:
        raise OptisimError(f"a mask has at most {MOST_LEVELS} layers, not {levels}")
    if rules.etch_masks and levels & (levels - 1):
        raise OptisimError(f"binary etch masks make 2, 4, 8, … levels, not {levels}")
    require_memory(400.0 * design["phase_rad"].size * (1 + 2 * rules.etch_masks), "this mask", "use fewer apertures")
    feature_um, gap_um = _finest_um(config, design)
    for name, found, least in (("feature", feature_um, rules.min_feature_um), ("gap", gap_um, rules.min_gap_um)):
        if found < least - 1e-9:
            remedy = ": give the table again with --atoms, and --atoms-sizes-um to leave such sizes out" * bool(
                config.atoms
            )
            raise OptisimError(f"the smallest {name} is {found:.4g} µm, under min_{name}_um = {least:g}{remedy}")

    artist = _Artist(gdstk, config, design, rules)
    top = artist.pillars() if config.atoms else artist.etch_masks(levels) if rules.etch_masks else artist.levels(levels)
    # Coordinates are 32-bit multiples of the database unit, and would wrap.
    unit_um = max(FINEST_UNIT_UM, 10 ** np.ceil(np.log10(artist.reach_um / (2**31 - 1))))
    drawing.require_resolved(unit_um, min(feature_um, gap_um or feature_um), artist.reach_um, ".gds")
    library = gdstk.Library("optisim", unit=1e-6, precision=1e-6 * unit_um)
    library.add(top, *sorted(top.dependencies(True), key=lambda cell: cell.name))
    say(f"the smallest feature is {feature_um:.4g} µm, and the smallest gap {gap_um:.4g} µm")
    with tempfile.TemporaryDirectory() as folder:
        library.write_gds(Path(folder, "mask.gds"))
        return Path(folder, "mask.gds").read_bytes()


def _finest_um(config: MetasurfaceSettings, design: Design) -> tuple[float, float]:
    """The narrowest shape, and the narrowest gap between neighbours. Gapless squares merge, or are a pitch apart."""
    pitch_um, width_um, across = config.pitch_um, float(design["aperture_width_um"]), config.atoms_across
    if not config.atoms and width_um == pitch_um:
        return pitch_um, pitch_um
    sizes = design["size_um"] if config.atoms else np.full(design["phase_rad"].shape, width_um)
    feature_um, gap_um = np.inf, pitch_um
    for size_um in drawing.phase_masks(config, sizes).values():
        size_um = on_sites(design, np.where(size_um > 0, size_um, np.nan), np.nan)
        feature_um = np.fmin.reduce(size_um, None, initial=feature_um)
        gaps = [pitch_um / across - size_um] * (across > 1)
        for axis in (0, 1):
            centre_um = on_sites(design, design["aperture_um"][:, 1 - axis], np.nan)
            reach_um = (size_um + pitch_um * (1 - 1 / across)) / 2
            gaps.append(np.delete(centre_um - reach_um, 0, axis) - np.delete(centre_um + reach_um, -1, axis))
        gap_um = min(np.fmin.reduce(gap, None, initial=gap_um) for gap in gaps)
    return float(min(feature_um, pitch_um)), float(max(gap_um, 0))


class _Artist:
    """Draws the cells of one file. Each method gives its top cell."""

    def __init__(self, gdstk: Any, config: MetasurfaceSettings, design: Design, rules: MaskRules) -> None:
        self.gdstk, self.config, self.design = gdstk, config, design
        self.centre_um, self.square_um = design["aperture_um"][:, :2], CORNERS * design["aperture_width_um"]
        half_um = np.array(config.surface_shape[::-1]) * config.pitch_um / 2
        self.mark_um = max(MARK_UM, MARK_SHARE * 2 * half_um.max(), 10 * rules.min_feature_um, 20 * rules.min_gap_um)
        self.corner_um = half_um + 2 * self.mark_um
        # Wide enough for the marks, and for a label of 40 letters from the left one.
        self.spacing_um = max(2 * self.corner_um[0], 24 * self.mark_um) + 4 * self.mark_um
        self.reach_um = drawing.extent_um(design)
        if config.atoms or rules.etch_masks:
            masks = config.surfaces * len(config.layers_with("phase"))
            self.reach_um = (masks - 1) * self.spacing_um + self.corner_um.max() + 24 * self.mark_um

    def levels(self, levels: int) -> Any:
        """A square for each aperture, on the layer whose number is its thickness level. Level 0 is empty."""
        top = self.gdstk.Cell("metasurface")
        for phase, x_um in zip(*drawing.side_by_side(self.design, "phase_rad"), strict=True):
            level = _level(phase, levels)
            for number in np.unique(level):
                at_um = self.centre_um[level == number] + [x_um, 0]
                top.add(self._repeated(self.gdstk.Polygon(self.square_um + at_um[0], layer=int(number)), at_um))
        return top

    def etch_masks(self, levels: int) -> Any:
        """Mask b, on layer b, opens the apertures for an etch of 2ᵇ⁻¹ steps. The thickest level is not etched."""
        config, cells, layers = self.config, {}, range(1, levels.bit_length())
        step_um = config.wavelength_um / levels / (config.dielectric_index - 1)
        openings = {b: self.gdstk.Cell(f"opening_{b}").add(self.gdstk.Polygon(self.square_um, layer=b)) for b in layers}
        for name, phase in drawing.phase_masks(config, self.design["phase_rad"]).items():
            steps, cell = levels - 1 - _level(phase, levels), self.gdstk.Cell(_cell_name(name))
            for b, opening in openings.items():
                depth = 2 ** (b - 1)
                cell.add(*self._references(opening, self.centre_um[steps & depth > 0]))
                etch = f"{depth * step_um:.4g} um" if config.dielectric_index else f"{depth}/{levels} wave"
                cell.add(*self._marks(f"{name} mask {b} etch {etch}".strip(), b, row=b))
            cells[name] = cell
        return self._top(cells)

    def pillars(self) -> Any:
        """A cell for each size, and a reference to one for each aperture."""
        config, cells, across = self.config, {}, self.config.atoms_across
        period_um, angle = config.pitch_um / across, np.linspace(0, 2 * np.pi, CIRCLE_POINTS, endpoint=False)
        outline = np.stack([np.cos(angle), np.sin(angle)], 1) / 2 if config.atoms.shape == "round" else CORNERS
        atoms = {}
        for size_um in filter(None, np.unique(self.design["size_um"]).tolist()):
            name = f"{size_um * 1000:.10g}nm".replace(".", "p")
            atom = self.gdstk.Cell(f"pillar_{name}").add(self.gdstk.Polygon(outline * size_um, layer=PILLAR_LAYER))
            if across > 1:
                first_um, spacing_um = ((1 - across) / 2 * period_um,) * 2, (period_um,) * 2
                array = self.gdstk.Reference(atom, first_um, columns=across, rows=across, spacing=spacing_um)
                atom = self.gdstk.Cell(f"aperture_{name}").add(array)
            atoms[size_um] = atom
        for name, sizes in drawing.phase_masks(config, self.design["size_um"]).items():
            cells[name], order = self.gdstk.Cell(_cell_name(name)), np.argsort(sizes, kind="stable")
            found, starts = np.unique(sizes[order], return_index=True)
            for size_um, group in zip(found.tolist(), np.split(order, starts[1:]), strict=True):
                cells[name].add(*self._references(atoms[size_um], self.centre_um[group]) if size_um else ())
            label = f"{name} pillars for {config.wavelength_um:g} um".strip()
            cells[name].add(*self._marks(label, PILLAR_MARKS_LAYER, row=1))
        return self._top(cells)

    def _repeated(self, first: Any, at_um: np.ndarray) -> Any:
        if len(at_um) > 1:
            first.repetition = self.gdstk.Repetition(offsets=at_um[1:] - at_um[0])
        return first

    def _references(self, cell: Any, at_um: np.ndarray) -> list[Any]:
        return [self._repeated(self.gdstk.Reference(cell, at_um[0]), at_um)] if len(at_um) else []

    def _marks(self, label: str, layer: int, row: int) -> Iterator[Any]:
        """A cross off each corner, and the label as printed letters and as text. The letters show a mirrored mask."""
        style = {"layer": layer, "datatype": MARKS_DATATYPE}
        for corner_um in 2 * CORNERS * self.corner_um:
            yield self.gdstk.cross(corner_um, self.mark_um, self.mark_um / 10, **style)
        start_um = -self.corner_um - [0, 1.3 * self.mark_um * (row + 0.5)]
        yield from self.gdstk.text(label, self.mark_um, start_um, **style)
        yield self.gdstk.Label(label, start_um, anchor="sw", layer=layer)

    def _top(self, cells: dict[str, Any]) -> Any:
        placed = (self.gdstk.Reference(cell, (i * self.spacing_um, 0)) for i, cell in enumerate(cells.values()))
        return self.gdstk.Cell("metasurface").add(*placed)


def _level(phase_rad: np.ndarray, levels: int) -> np.ndarray:
    return np.rint(phase_rad * levels / (2 * np.pi)).astype(int) % levels


def _cell_name(mask: str) -> str:
    return mask.replace("-", "_") or "surface"
