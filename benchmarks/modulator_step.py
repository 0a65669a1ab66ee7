"""A training step of the `slm` bench, with 20 regions and batch 500, at 5 and 21 wavelengths, beside its rivals."""

import argparse
from functools import partial

import numpy as np
from plain_steps import padded_fft
from rivals import add_chromatix, compare
from timing import report

import optisim

DESIGN_UM, FWHM_UM, PITCH_UM, BOX_UM, DISTANCE_UM, SIDE = 0.532, 0.03, 8.0, 100.0, 2e5, 256


def box_filters(centre_um, wavelength_um):
    """Weights on the padded transform's samples, for the mean over a pixel and a region whose centres add to these."""
    lag, sample = np.arange(1 - SIDE, SIDE), np.fft.fftfreq(2 * SIDE)
    cycles = PITCH_UM / (wavelength_um * DISTANCE_UM)  # across an aperture, for each micrometre on the camera
    response = np.sinc(lag * BOX_UM * cycles) ** 2 * np.exp(2j * np.pi * np.outer(centre_um * cycles, lag))
    return (response @ np.exp(-2j * np.pi * np.outer(lag, sample))).real * np.sinc(centre_um * cycles)[:, None] ** 2


def tables_of(layout, wavelength_um, weight):
    tables = {"design_um": np.float32(DESIGN_UM), "wavelength_um": np.float32(wavelength_um)}
    for axis, name, index in ((1, "in_y", "row"), (0, "in_x", "column")):
        (source, of_source), (region, of_region) = (
            np.unique(centres[:, axis], return_inverse=True) for centres in (layout.source_um, layout.detector_um)
        )
        centre_um = np.add.outer(source, region / np.hypot(1, region / DISTANCE_UM)).ravel()
        filters = [np.sqrt(w) / um * box_filters(centre_um, um) for um, w in zip(wavelength_um, weight, strict=True)]
        tables |= {name: np.float32(filters), index: np.add.outer(of_source * len(region), of_region)}
    return tables


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add_chromatix(parser)
    options, results = {"tolerance": 0.03, "chromatix_python": parser.parse_args().chromatix_python}, {}
    plain = {"padded FFTs in turn": padded_fft, "padded FFTs together": partial(padded_fft, together=True)}
    for count in (5, 21):
        # Sharp lines, so that every contender computes these same wavelengths in every step.
        offset = np.linspace(-1, 1, count)
        wavelength_um, weight = DESIGN_UM + FWHM_UM * offset, 16.0 ** -(offset**2)
        lines = {"spectrum_um": tuple(wavelength_um), "spectrum_weights": tuple(weight), "wavelengths": count}
        regions = {"pairs": 1, "detector_pitch_um": 2000.0, "phase_noise_rad": 0.0, "batch_size": 500}
        config = optisim.MetasurfaceConfig.preset("slm", bandwidth=0.0, **lines, **regions)
        tables = partial(tables_of, wavelength_um=wavelength_um, weight=weight)
        results[f"{count} wavelengths"] = compare(config, tables, plain, steps=10, **options)
    report(**results)


if __name__ == "__main__":
    main()
