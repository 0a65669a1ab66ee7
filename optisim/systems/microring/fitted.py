"""A fitted ring: its figures, its picture, and the file that describes a chip of such rings."""

import math
import textwrap
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from jaxtyping import Float
from matplotlib.figure import Figure

from optisim.layers.ring_chip import RingChip
from optisim.layers.weight_banks import SPECTRUM_TABLE
from optisim.output import figures
from optisim.output.files import check_target, write_bytes
from optisim.output.tables import markdown_table
from optisim.physics import microring
from optisim.physics.ring_fit import Comb, Estimate, Ring
from optisim.text import one_line

LOWEST_WEIGHT = 0.1  # a ring whose weight peaks below this cannot serve in a bank
WEIGHT_MARGIN = 0.85  # of the weights that a lone ring reaches, since its neighbours take some light
MOST_SPECTRUM_POINTS = 500_000


@dataclass(frozen=True, eq=False, repr=False)
class RingFit:
    """What `fit_ring` found. Each `Estimate` is a `value` with its standard `uncertainty`.

    Attributes:
      rings: every ring that gives this sweep, by what it assumes. The first is `ring`, which the file describes.
    """

    file: str
    radius_um: float
    series: dict[str, str]  # those that were used, by their role
    wavelength_um: Float[np.ndarray, " points"]
    powers: Float[np.ndarray, "ports points"]
    resonances_um: Float[np.ndarray, " dips"]
    comb: Comb
    rings: dict[str, Ring]

    @property
    def ring(self) -> Ring:
        return next(iter(self.rings.values()))

    @property
    def length_um(self) -> float:
        return 2 * math.pi * self.radius_um

    @property
    def fsr_um(self) -> float:
        return self.comb.fsr_um

    @property
    def n_group(self) -> Estimate:
        return Estimate(*(part / self.length_um for part in self.comb.group_length_um))

    def as_dict(self) -> dict[str, Any]:
        """The figures, as `--json` prints them."""
        comb, (n_group, n_group_uncertainty) = self.comb, self.n_group
        measured, fitted = (np.hstack([getattr(r, name) for r in comb.resonances]) for name in ("measured", "fitted"))
        return {
            "series": self.series,
            "resonances_um": np.sort(self.resonances_um).tolist(),
            "resonances_fitted": len(comb.resonances),
            "center_wavelength_um": comb.center_wavelength_um,
            "fsr_um": comb.fsr_um,
            "fsr_um_uncertainty": comb.fsr_um * n_group_uncertainty / n_group,
            "n_group": n_group,
            "n_group_uncertainty": n_group_uncertainty,
            "finesse": comb.finesse,
            "quality_factor": comb.center_wavelength_um * comb.finesse / comb.fsr_um,
            **_flat(self.ring),
            "solutions": [{"assumes": name, **_flat(ring)} for name, ring in self.rings.items()],
            "rms_error": float(np.sqrt(np.mean((measured - fitted) ** 2))),
            "rms_error_db": float(np.sqrt(np.mean((_db(measured[0]) - _db(fitted[0])) ** 2))),
            "notes": self.notes(),
        }

    def report(self) -> str:
        """The figures as text."""
        found = self.as_dict()
        rows = [[name, *map(_shown, ring)] for name, ring in self.rings.items()]
        rows[0][0] += " (chosen)" * (len(rows) > 1)
        fsr_nm = Estimate(1e3 * found["fsr_um"], 1e3 * found["fsr_um_uncertainty"])
        lines = [
            *(f"{role}: series {name}" for role, name in self.series.items()),
            f"resonances: {len(self.resonances_um)} found, {found['resonances_fitted']} fitted",
            f"at {1e3 * found['center_wavelength_um']:.3f} nm: FSR {_shown(fsr_nm)} nm, "
            f"n_group {_shown(self.n_group)}, finesse {found['finesse']:.1f}, loaded Q {found['quality_factor']:,.0f}",
            f"rms error: {found['rms_error']:.2g} of the envelope; {found['rms_error_db']:.2g} dB at the through port",
        ]
        table = markdown_table(["ring", "input coupling", "drop coupling", "loss (dB/cm)"], rows)
        return "\n".join([*lines, "", table, "", *(f"note: {note}" for note in found["notes"])])

    def __repr__(self) -> str:
        return self.report()

    def notes(self) -> list[str]:
        """What the sweep cannot tell, and where the fit or the file departs from it."""
        comb, notes = self.comb, [self._ambiguity()]
        if splits := [each.split for each in comb.resonances if each.split]:
            notes.append(
                f"{len(splits)} of {len(comb.resonances)} resonances are split, by about {np.median(splits):.2g} "
                "linewidths. The fit allows for that back-scatter; the file's rings have none."
            )
        if comb.points_per_linewidth < 4:
            notes.append(f"A linewidth has only {comb.points_per_linewidth:.1f} points: finer steps would fit better.")
        vague = [name for name, (value, spread) in self.ring._asdict().items() if spread > 0.1 * abs(value)]
        if vague:
            notes.append(f"The sweep leaves {' and '.join(vague)} uncertain by over 10%.")
        orders = (1 / self.resonances_um - 1 / comb.center_wavelength_um) * comb.group_length_um.value
        if (miss := np.abs(orders - np.round(orders)).max()) * comb.finesse > 1:
            notes.append(
                f"The file has one group index, so resonances far from its centre are up to "
                f"{1e3 * miss * comb.fsr_um:.2g} nm from the measured ones."
            )
        return notes + self._chip()[1]

    def _ambiguity(self) -> str:
        if not self.ring.coupling_drop.value:
            return (
                "Coupling and loss cannot be told apart: both rings give this sweep. Choose with --coupled under|over; "
                "a wider gap makes an under-coupled ring's dips shallower. If there is a drop bus, give --add-drop."
            )
        if "equal couplers" not in self.rings:
            return (
                "Coupling and loss cannot be told apart: both rings give this sweep. Choose with --coupled under|over."
            )
        note = "The drop coupling and the loss cannot be told apart, so the two couplers are taken as equal."
        if len(self.powers) == 1:
            return note
        gain_db = 10 * math.log10(self.comb.drop_gain(self.ring, self.length_um))
        note += f" That puts the drop port's gain at {gain_db:+.2f} dB; if you know it, give --drop-gain-db."
        return note + " So large a difference suggests that --drop is another port." * (abs(gain_db) > 10)

    def _waveguide(self) -> dict[str, float]:
        """A sweep does not tell the order of a resonance, so `n_eff` is a usual one that puts one at the centre."""
        centre_um, n_group = self.comb.center_wavelength_um, max(1.0, self.n_group.value)
        order = math.ceil(np.clip(0.8 * n_group, 1.01, RingChip.n_eff) * self.length_um / centre_um)
        return {"center_wavelength_um": centre_um, "n_eff": order * centre_um / self.length_um, "n_group": n_group}

    def _chip(self) -> tuple[dict[str, Any], list[str]]:
        """The settings of banks of this ring that can be calibrated, and notes on what that took."""
        to_input, to_drop, loss_db_cm = (float(f"{max(0, part.value):.6g}") for part in self.ring)
        alpha, notes = microring.field_transmission(self.length_um, loss_db_cm), []
        if not to_drop:
            to_drop = to_input
            notes.append("A bank needs a drop bus, so for training the ring gets a second coupler like its first.")

        def reach(to_input: Any, to_drop: Any) -> np.ndarray:
            highest, lowest = (microring.ring_weight(phase, to_input, to_drop, alpha) for phase in (0.0, np.pi))
            return np.minimum(highest, np.negative(lowest))

        if reach(to_input, to_drop) < LOWEST_WEIGHT:
            tried = 1 / (1 + np.logspace(5, -1, 400))
            reached = reach(tried, tried)
            to_input = to_drop = float(f"{tried[np.argmax(reached >= min(0.5, reached.max()))]:.3g}")
            notes.append(
                f"This ring cannot give weights of both signs, so for training its couplings are {to_input:g}."
            )
        couplings = {"coupling_in": [to_input], "coupling_drop": [to_drop]}
        chip: dict[str, Any] = {"radius_um": self.radius_um, "loss_db_cm": loss_db_cm, **self._waveguide()}
        chip |= {"coupling": to_input} if to_input == to_drop else couplings
        one = RingChip(rings=1, **chip)
        # The heaters must undo the scatter, and then move a ring by half a channel spacing.
        heater_rad = 4 * one.shift_rad(one.scatter_um) + np.pi * min(1, one.channel_spacing / one.finesse)
        changes = {
            "rings": int(np.clip(one.finesse // one.channel_spacing, 1, RingChip.rings)),
            "weight_range": float(
                np.clip(round(WEIGHT_MARGIN * float(reach(to_input, to_drop)), 2), 0.01, one.weight_range)
            ),
            "heater_bias_mw": float(max(one.heater_bias_mw, math.ceil(heater_rad / np.pi * one.heater_mw_per_pi))),
        }
        if changes := {name: value for name, value in changes.items() if value != getattr(RingChip, name)}:
            listed = ", ".join(f"{name} = {value:g}" for name, value in changes.items())
            notes.append(f"To suit this ring's finesse, loss and FSR, the banks for training have {listed}.")
        return chip | changes, notes

    @property
    def chip(self) -> RingChip:
        """Banks of this ring, for `layers.microring.convert`."""
        return RingChip.from_dict(self._chip()[0])

    def toml(self) -> str:
        """The chip for `train`, and under it the one measured ring for `spectrum`."""
        band_um = [float(self.wavelength_um.min()), float(self.wavelength_um.max())]
        linewidths = np.ptp(band_um) * self.comb.finesse / self.fsr_um
        ring = {
            "sweep_um": [round(end, 9) for end in band_um],
            "sweep_points": int(np.clip(20 * linewidths, 2001, MOST_SPECTRUM_POINTS)),
            "radius_um": [self.radius_um],
            "coupling_in": [self.ring.coupling_in.value],
            "coupling_drop": [self.ring.coupling_drop.value],
            "ring_loss_db_cm": max(0.0, self.ring.loss_db_cm.value),
            **self._waveguide(),
        }
        about = (
            f"Fitted to {one_line(self.file)} by optisim fit-ring.\n\n{self.report()}\n\n"
            f"`optisim train --config` reads the keys on top, and `optisim spectrum` the table [{SPECTRUM_TABLE}]. "
            "n_eff is not measured: it only puts a resonance at center_wavelength_um."
        )
        lines = (part for line in about.split("\n") for part in textwrap.wrap(line, 118) or [""])
        comments = "".join(f"# {line}".rstrip() + "\n" for line in lines)
        return f"{comments}\n{tomli_w.dumps(self._chip()[0] | {SPECTRUM_TABLE: ring})}"

    def picture(self) -> Figure:
        """The whole sweep with the fit and its envelope, and the middle resonance without the envelope."""
        figure, (whole, close, misfit) = figures.panels(3, 1, (9.0, 3.1))
        middle = min(self.comb.resonances, key=lambda each: abs(1 / each.centre - self.comb.center_wavelength_um))
        ports = list(zip(("through", "drop"), ("tab:blue", "tab:orange"), strict=True))[: len(self.powers)]
        for i, (port, colour) in enumerate(ports):
            whole.plot(1e3 * self.wavelength_um, _db(self.powers[i]), color=colour, linewidth=0.6, label=port)
            close.plot(1e3 / middle.axis, _db(middle.measured[i]), ".", color=colour, markersize=3, label=port)
            close.plot(1e3 / middle.axis, _db(middle.fitted[i]), "k", linewidth=0.8, label="fit" * (i == 0))
            misfit.plot(1e3 / middle.axis, middle.measured[i] - middle.fitted[i], color=colour, label=port)
        for each in self.comb.resonances:
            first = each is middle
            whole.plot(1e3 / each.axis, _db(each.envelope), "tab:green", linewidth=1.2, label="envelope" * first)
            for i, fitted in enumerate(each.fitted * each.envelope):
                whole.plot(1e3 / each.axis, _db(fitted), "k", linewidth=0.6, label="fit" * (first and i == 0))
        whole.set(title=figures.plain(one_line(self.file)), ylabel="power (dB)")
        close.set(title="the middle resonance", ylabel="share of the envelope (dB)")
        misfit.set(ylabel="measured − fitted share")
        for axes in (whole, close, misfit):
            axes.set(xlabel="wavelength (nm)")
            axes.ticklabel_format(useOffset=False)
            axes.grid(alpha=0.3)
            axes.legend(fontsize=8, loc="lower right")
        return figure

    def save(self, to: str | Path, *, overwrite: bool = False) -> None:
        """Write the `.toml` file, and the picture as a `.png` of the same name."""
        check_targets(to := Path(to), overwrite)
        text, picture = self.toml(), figures.png_bytes(self.picture())
        write_bytes(to, text.encode(), overwrite=overwrite)
        write_bytes(to.with_suffix(".png"), picture, overwrite=overwrite)


def check_targets(to: Path, overwrite: bool) -> None:
    """Refuse a name that is taken, for the file or for its picture."""
    check_target(to, [".toml"], overwrite)
    check_target(to.with_suffix(".png"), [".png"], overwrite)


def _flat(ring: Ring) -> dict[str, float]:
    parts = ring._asdict().items()
    return {name + end: number for name, part in parts for end, number in zip(("", "_uncertainty"), part, strict=True)}


def _db(power: np.ndarray) -> np.ndarray:
    """Noise can take a reading to zero or below, which is shown 60 dB under the peak."""
    return 10 * np.log10(np.maximum(power, 1e-6 * power.max()))


def _shown(estimate: Estimate) -> str:
    """To two digits of its uncertainty, and at most six of its own."""
    value, uncertainty = estimate
    if not uncertainty:
        return f"{value:.6g}"
    decimals = max(0, 1 - math.floor(math.log10(max(uncertainty, 1e-4 * abs(value)))))
    return f"{value:.{decimals}f} ± {max(uncertainty, 10.0**-decimals):.{decimals}f}"
