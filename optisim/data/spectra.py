"""A source's spectrum as a spectrometer saved it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np
from matplotlib.figure import Figure
from scipy import ndimage

from optisim.data.series import chosen, listed, powers, read_series, wavelength_axis, wavelengths_um
from optisim.errors import OptisimError
from optisim.measurement import Measurement
from optisim.output.figures import curves, plain
from optisim.physics.spectrum import Spectrum, lines

# With fewer rows, a table lists separate lines and their powers.
CURVE_ROWS = 12
# Light starts at this many standard deviations of the noise, and at this share of the peak.
NOISE_MARGIN, FAINTEST = 5.0, 2e-3
# A level is the background if so large a share of the readings lies at it.
BACKGROUND_SHARE = 0.3
FULL_SCALES = (2**12 - 1, 2**14 - 1, 2**16 - 1, 2**18 - 1)


@dataclass(frozen=True, repr=False)
class MeasuredSpectrum(Measurement):
    """The light in a file: each wavelength's `density` over the peak's, and its `weight`, or share of the power."""

    options = {
        "dark": "a file of the same spectrometer without the light, to subtract",
        "unit": "of the wavelengths, if the header has none: nm, um, mm, m or angstrom",
        "scale": "of the light, if the header does not say: dB or linear",
        "column": "the name or number of the column with the light, if there are several",
    }

    wavelength_um: tuple[float, ...] = ()
    density: tuple[float, ...] = ()
    weight: tuple[float, ...] = ()

    @classmethod
    def read(
        cls, path: str, settings: Any = None, dark: str = "", unit: str = "", column: str = "", scale: str = ""
    ) -> Self:
        wavelength_um, light = _readings(path, unit, column, scale)
        if light.max() in FULL_SCALES and np.sum(light == light.max()) > 2:
            raise OptisimError(f"{path} is cut off at {light.max():g} counts, where the spectrometer saturates")
        if dark:
            dark_um, without = _readings(Path(dark).expanduser(), unit, column, scale)
            if dark_um.shape != wavelength_um.shape or not np.allclose(dark_um, wavelength_um, rtol=1e-4):
                raise OptisimError(f"{dark} has other wavelengths than {path}: take both with one spectrometer")
            if -(light - without).min() > (light - without).max():
                raise OptisimError(f"the dark file {dark} is brighter than {path}: swap them")
            light = light - without
        width_um = np.ones(len(light))
        if len(light) >= CURVE_ROWS:
            light, width_um = _without_background(light), np.gradient(wavelength_um)
        if not (lit := light > 0).any():
            raise OptisimError(
                f"{path} shows no light above its background and noise. A list of lines has under {CURVE_ROWS} rows"
            )
        kept = ndimage.binary_dilation(lit)  # with a zero on each side, for the picture
        weight = np.maximum(light, 0) * width_um
        values = (np.round(each[kept], 9) for each in (np.maximum(light, 0) / light.max(), weight / weight.sum()))
        return cls(Path(path).name, wavelength_um[kept], *values)  # type: ignore[arg-type]

    def spectrum(self, stretch: float = 1.0) -> Spectrum:
        """For the physics, with every wavelength multiplied by `stretch`."""
        return lines(np.multiply(self.wavelength_um, stretch), self.weight)

    @property
    def mean_um(self) -> float:
        return float(np.average(self.wavelength_um, weights=self.weight))

    @property
    def half_maximum_um(self) -> tuple[float, float]:
        """The first and the last wavelength with half the peak's density."""
        wavelength_um, density = np.array(self.wavelength_um), np.array(self.density)
        first, last = np.flatnonzero(density >= 0.5)[[0, -1]]
        edges = ([max(first - 1, 0), first], [min(last + 1, len(density) - 1), last])
        low, high = (float(np.interp(0.5, density[pair], wavelength_um[pair])) for pair in edges)
        return low, high

    def summary(self) -> str:
        lit_um, (low, high) = self.spectrum().wavelength_um, self.half_maximum_um
        peak_um = self.wavelength_um[np.argmax(self.density)]
        return (
            f"peak at {peak_um:.4g} µm, mean {self.mean_um:.4g} µm, FWHM {high - low:.3g} µm; "
            f"light from {lit_um[0]:.4g} to {lit_um[-1]:.4g} µm"
        )

    def picture(self) -> Figure:
        named = {"": (self.wavelength_um, self.density)}
        figure = curves(named, xlabel="wavelength (µm)", ylabel="light over its peak, less the background")
        figure.axes[0].plot(self.half_maximum_um, [0.5, 0.5], "|--", color="tab:orange")
        figure.axes[0].set_title(plain(f"{self.file}\n{self.summary()}"), size=8)
        return figure


def _readings(path: str | Path, unit: str, column: str, scale: str) -> tuple[np.ndarray, np.ndarray]:
    """Rising wavelengths, and the mean reading at each."""
    series = read_series(path)
    axis = wavelength_axis(series)
    others = [each for each in series if each is not axis and not each.says("pixels?|index|no")]
    others = [each for each in others if len(others) == 1 or np.any(np.diff(each.values) != 1)]
    if not column and len(others) != 1:
        remedy = f"choose one of {listed(others)} with --spectrum-column" if others else "it needs one"
        raise OptisimError(f"{path} has {len(others)} columns of light beside its wavelengths: {remedy}")
    light = powers(chosen(series, column) if column else others[0], scale)
    wavelength_um, place = np.unique(wavelengths_um(axis, unit, "--spectrum-unit"), return_inverse=True)
    return wavelength_um, np.bincount(place, light) / np.bincount(place)


def _without_background(light: np.ndarray) -> np.ndarray:
    """The readings less any flat background, and zero wherever they hold only noise or one hot pixel."""
    # Second differences of independent noise have √6 times its deviation, and 1.48 times their median size is theirs.
    lowest = light <= np.quantile(light, BACKGROUND_SHARE)
    noise = 1.48 * np.median(np.abs(np.diff(light, 2, prepend=light[0], append=light[-1]))[lowest]) / 6**0.5
    # Broad, faint light shows only in the mean of many pixels.
    width = int(np.clip(len(light) // 40, 1, 25))
    smooth = ndimage.uniform_filter1d(ndimage.median_filter(light, min(width, 5)), width)
    level = np.median(smooth[smooth <= np.quantile(smooth, BACKGROUND_SHARE)])
    faint, bright = (max(NOISE_MARGIN * noise / n**0.5, FAINTEST * (light.max() - level)) for n in (width, 1))
    at_level = np.abs(smooth - level) <= faint
    if at_level.mean() < BACKGROUND_SHARE or (at_level.all() and level > 100 * np.ptp(light)):
        return np.where(light > FAINTEST * light.max(), light, 0)
    level = np.median(smooth[at_level])
    if not noise:  # a computed table may give a line one row
        return np.where(light - level > bright, light - level, 0)
    # A spectrometer spreads even a laser's line over several pixels.
    narrow = ndimage.binary_opening(light - level > bright, np.ones(3))
    broad = ndimage.binary_opening(smooth - level > faint, np.ones(2 * width + 1))
    return np.where(narrow | broad, light - level, 0)
