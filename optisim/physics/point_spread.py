"""One thin layer at small angles, where one point-spread function serves every source and every detector.

    T[s, p] = (z/r_p²)² / r_s² · PSF(α_s + α_p)        PSF(α) = |Σ_k t_k · ⟨exp(iπc·x²/λ − 2πi·α·x/λ)⟩_k|²

Here r is the rms distance to the layer's points, α a direction sine, c = 1/z₁ + 1/z₂ − 1/f the defocus, and ⟨⟩ the
mean over aperture k. All wavelengths are transformed onto one lattice of directions and summed. Pixels and detectors
are then box filters. A wide layer's t also carries its aberration, and where that differs between the detectors each
has a PSF of its own. `small_angles.SmallAngles` plans it.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int

from optisim.physics.grids import centred
from optisim.physics.numerics import einsum, matmul, phasor, power, pytree, static, stored


@pytree
class Transform:
    """One wavelength's Fourier transform from apertures to directions, along y and x, at any defocus."""

    y: Complex[Array, "y_directions rows"]
    x: Complex[Array, "x_directions columns"]
    wavelength_um: Float[Array, ""]

    def __call__(self, real: Array, imaginary: Array, view: Any) -> list[list[Array]]:
        field = einsum("syx,ux->syu", jax.lax.complex(real, imaginary), self.x)
        return [[power(einsum("syu,vy->suv", field, self.y))]]


@pytree
class FocusedTransform:
    """The same in focus, in a quarter of the operations: even parts need only cosines, and odd parts only sines.

    Attributes:
      before: the chirp and tilt of each row and column, for each view.
      envelope: one aperture's share of the light in each direction, which runs outwards from the middle on two sides.
      step_rad: the phase between neighbouring apertures, from one direction to the next.
    """

    before: list[Complex[Array, "views _"]]
    envelope: list[Float[Array, "views 2 _"]]
    step_rad: list[Float[Array, ""]]
    wavelength_um: Float[Array, ""]

    def __call__(self, real: Array, imaginary: Array, view: Any) -> list[list[Array]]:
        in_y, in_x = (factor[view] for factor in self.before)
        real, imaginary = _times(*_times(real, imaginary, in_x.real, in_x.imag), in_y.real[:, None], in_y.imag[:, None])
        real, imaginary = stored((real, imaginary))
        down, across = map(self._waves, (0, 1), real.shape[1:])
        (cc, sc, cs, ss), (icc, isc, ics, iss) = (
            [product for half in _transformed(part, across) for product in _transformed(half.mT, down)]
            for part in (real, imaginary)
        )
        envelope_y, envelope_x = (factor[view] for factor in self.envelope)
        return [
            [
                ((cc - y * x * ss + y * isc + x * ics) ** 2 + (icc - y * x * iss - y * sc - x * cs) ** 2)
                * (envelope_x[column, :, None] * envelope_y[row])
                for row, y in enumerate((-1, 1))
            ]
            for column, x in enumerate((-1, 1))
        ]

    def _waves(self, axis: int, apertures: int) -> tuple[Array, Array]:
        """The cosines and sines, by aperture of the first half and by direction."""
        place, direction = centred(apertures)[: (apertures + 1) // 2, None], jnp.arange(self.envelope[axis].shape[-1])
        cos, sin = phasor(self.step_rad[axis] * (place * (direction + 0.5)))
        return cos * np.where(place == 0, 0.5, 1), sin  # a middle aperture is in both halves


def _times(real: Array, imaginary: Array, cos: Array, sin: Array) -> tuple[Array, Array]:
    """A complex product in real arrays, which XLA vectorises on a CPU."""
    return real * cos - imaginary * sin, real * sin + imaginary * cos


def _transformed(values: Array, waves: tuple[Array, Array]) -> list[Array]:
    """The cosine and the sine transform along the last axis, from its two halves."""
    count = values.shape[-1]
    first, last = values[..., : (count + 1) // 2], jnp.flip(values[..., count // 2 :], -1)
    return list(map(matmul, stored((first + last, first - last)), waves))


@pytree
class BoxFilters:
    """The means of PSFs over each pair of a source and a detector. Lists hold y and then x.

    Attributes:
      falloff: 1/r_s² for each source, and (z/r_p²)² for each detector.
      separate: whether each detector has weights of its own. Otherwise each row and each column of them has.
    """

    source_index: list[Int[Array, " sources"]]
    detector_index: list[Int[Array, " detectors"]]
    falloff: list[Float[Array, " _"]]
    separate: bool = static()

    def applied(self, spreads: Array, in_y: Array, in_x: Array) -> Float[Array, "surfaces sources detectors"]:
        """The sum over the first axis of all three, which is for wavelengths.

        Args:
          spreads: by (surface, y, x), or with a PSF for each detector by (detector, surface, y, x).
          in_y, in_x: each direction's weight, by (detector or row of detectors, row of sources, direction).
        """
        by_column = einsum("lsyx,lebx->lsyeb" if spreads.ndim == 4 else "lesyx,lebx->lsyeb", spreads, in_x)
        row, column = self.source_index
        if self.separate:
            found = einsum("lday,lsydb->sabd", in_y, by_column)[:, row, column]
        else:
            found = einsum("lday,lsyeb->sabde", in_y, by_column)[:, row, column][..., *self.detector_index]
        return self.falloff[0][:, None] * found * self.falloff[1]


@pytree
class PointSpread:
    """What all wavelengths share.

    Attributes:
      weights: for the filters, along y and x.
      aberration_um: the optical path that the transform leaves out, in one view for all detectors or in one for each.
    """

    filters: BoxFilters
    weights: list[Float[Array, "_ _ _"]]
    aberration_um: Float[Array, "views rows columns"] | None

    def at_wavelength(self, transform: Transform | FocusedTransform, masks: Array, *_: Any) -> list[list[Array]]:
        """The PSF in blocks of directions by (surface, x, y), with a first axis for the views if there are several."""

        def spread(view: Any) -> list[list[Array]]:
            parts = masks[:, 0].real, masks[:, 0].imag
            if self.aberration_um is not None:
                parts = _times(*parts, *phasor(2 * np.pi / transform.wavelength_um * self.aberration_um[view]))
            return transform(*parts, view)

        views = 1 if self.aberration_um is None else len(self.aberration_um)
        return spread(0) if views == 1 else jax.lax.map(jax.checkpoint(spread), jnp.arange(views))

    def finish(self, blocks: list[list[Array]]) -> Array:
        """From the sum over the spectrum to (surfaces, sources, detectors)."""
        return self.filters.applied(jnp.block(blocks).mT[None], self.weights[0][None], self.weights[1][None])
