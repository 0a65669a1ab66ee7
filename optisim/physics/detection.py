"""Turning detector readings into class scores, with no trained electronic weight.

Read noise can make a reading negative. Denominators take magnitudes, so scores keep their order and lie in [−1, 1].
"""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, Int

from optisim.physics.numerics import require_shape, safe_ratio


def direct_scores(intensity: Float[ArrayLike, "*batch classes"]) -> Float[Array, "*batch classes"]:
    """Class scores by direct detection, with one reading I for each class: I / max|I|. All zero in the dark."""
    return safe_ratio(intensity, jnp.max(jnp.abs(intensity), axis=-1, keepdims=True))


def differential_scores(
    plus: Float[ArrayLike, "*batch classes pairs"], minus: Float[ArrayLike, "*batch classes pairs"]
) -> Float[Array, "*batch classes"]:
    """Class scores by differential detection: (I⁺ − I⁻) / (|I⁺| + |I⁻|), averaged over each class's detector pairs.

    Args:
      plus: I⁺, the readings that count for a class, in any unit.
      minus: I⁻, the readings that count against it.

    Returns:
      Scores in [−1, 1]. A pair in the dark contributes zero.
    """
    require_shape("minus", minus, *np.shape(plus))
    return safe_ratio(jnp.subtract(plus, minus), jnp.abs(plus) + jnp.abs(minus)).mean(axis=-1)


def class_scores(
    intensity: Float[Array, "*batch detectors"],
    plus: Int[ArrayLike, "classes pairs"],
    minus: Int[ArrayLike, "classes _"],
) -> Float[Array, "*batch classes"]:
    """Class scores from all the detectors' readings, by differential or direct detection.

    Args:
      intensity: the readings, in any unit.
      plus: the indices of the detectors that count for each class.
      minus: the indices of their partners, which count against it. Of shape (classes, 0) for direct detection.

    Returns:
      The `differential_scores` of the pairs, or the `direct_scores` of each class's summed `plus` readings.
    """
    detectors = intensity.shape[-1]
    for listed in (np.asarray(index) for index in (plus, minus) if not isinstance(index, jax.core.Tracer)):
        # JAX would read the last detector in place of one that does not exist.
        if np.any((listed >= detectors) | (listed < -detectors)):
            raise ValueError(f"plus and minus list detectors {listed.min()} to {listed.max()}, of only {detectors}")
    if jnp.size(minus) == 0:
        return direct_scores(intensity[..., plus].sum(axis=-1))
    return differential_scores(intensity[..., plus], intensity[..., minus])
