"""Phase masks that focus a point of the display on a point of the detector plane."""

import numpy as np
from jaxtyping import Float

from optisim.errors import OptisimError
from optisim.physics.grids import centred
from optisim.systems.metasurface.layout import Layout, grid_sites


class Steering:
    """The first modulator focuses and the last one steers. Places are (y, x) in µm, for all apertures or for each.

    Attributes:
      place_um, site: each aperture's place, and its (row, column).
      magnification: of the display on the detector plane, through such masks.
    """

    def __init__(self, layout: Layout) -> None:
        config, self.layout = layout.config, layout
        self.place_um, self.modulators = layout.aperture_um[:, 1::-1], config.layers_with("phase")
        self.site = np.stack(grid_sites(layout.aperture_um, config.surface_shape, config.pitch_um), axis=1)
        first, last, end = self.modulators[0] + 1, self.modulators[-1] + 1, config.layers + 1
        self.before, self.behind, self.behind_last = (
            self._rays(*span) for span in ((0, first), (first, end), (last, end))
        )
        if min(abs(matrix[0, 1]) for matrix in (self.before, self.behind, self.behind_last)) < config.wavelength_um:
            raise OptisimError("a lens images a modulator onto the display or the detectors, so it cannot steer light")
        self.magnification = -self.behind[0, 1] / self.before[0, 1]

    def _rays(self, start: int, end: int) -> np.ndarray:
        """The ray matrix from just before one plane to just before another."""
        matrix, lenses = np.eye(2), (0, *(self.layout.config.focal_lengths_um or (0,) * end))
        for focal_um, gap_um in list(zip(lenses, self.layout.gaps_um, strict=False))[start:end]:
            matrix = np.array([[1, gap_um], [0, 1]]) @ [[1, 0], [-1 / focal_um if focal_um else 0, 1]] @ matrix
        return matrix

    def _path_um(self, point_um: np.ndarray, distance_um: float, bending: float) -> np.ndarray:
        """Exact in free space, where `bending` is 1, and paraxial in what lenses add."""
        straight = np.sign(distance_um) * np.sqrt(np.sum((self.place_um - point_um) ** 2, axis=-1) + distance_um**2)
        return straight + (bending - 1) * np.sum(self.place_um**2, axis=-1) / (2 * distance_um)

    def controls(self, source_um: np.ndarray, target_um: np.ndarray) -> Float[np.ndarray, "modulators apertures"]:
        axis, path_um = np.zeros(2), np.zeros((len(self.modulators), len(self.place_um)))
        path_um[0] = self._path_um(source_um, *self.before[:, 1]) + self._path_um(axis, *self.behind[0, ::-1])
        path_um[-1] += self._path_um(target_um, *self.behind_last[0, ::-1]) - self._path_um(
            axis, *self.behind_last[0, ::-1]
        )
        return np.mod(-path_um / self.layout.config.wavelength_um, 1)

    def mosaic(
        self, rng: np.random.Generator, targets_um: np.ndarray, across: int = 0
    ) -> Float[np.ndarray, "modulators apertures"]:
        """Random patches that each join a random pixel to one of the targets, as in a Shack–Hartmann sensor.

        Where its copy of the image lands tells the wavefront's slope over a patch, and its brightness the efficiency.
        There are about so many patches `across` the surface, or else from 2 to 6.
        """
        config = self.layout.config

        def patches() -> tuple[np.ndarray, int]:
            side = across or int(rng.integers(2, 7))
            row, column = (self.site * side / config.surface_shape + rng.random(2)).astype(int).T
            return row * (side + 1) + column, (side + 1) ** 2

        patch, count = patches()
        reach_um = [centred(side, self.layout.source_pitch_um)[-1] for side in self.layout.image_shape]
        source_um = rng.uniform(-1, 1, (count, 2)) * reach_um
        controls = self.controls(source_um[patch], targets_um[rng.integers(len(targets_um), size=count)][patch])
        controls[-1] += rng.random(count)[patch]
        for own, layer in zip(controls[:-1], self.modulators, strict=False):  # small tilts, which reach the next one
            (patch, count), steepest = patches(), 0.2 * self.layout.width_um / self.layout.gaps_um[layer + 1]
            sines = steepest * rng.uniform(-1, 1, (count, 2))
            own += np.sum(sines[patch] * self.place_um, axis=1) / config.wavelength_um + rng.random(count)[patch]
        return np.mod(controls, 1)
