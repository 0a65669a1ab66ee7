"""The sum over the areas of sources, apertures and detectors, for any angles and any number of layers.

A field starts from each sample point of the side that has fewer regions, which reciprocity allows. It crosses the
layers as Legendre modes of each aperture, and its intensity is averaged over the regions of the far side. Dropping
modes is a projection, so however few there are, it makes no light. `sampling.Sampling` plans it.
"""

import math
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Complex, Float, Int, PRNGKeyArray

from optisim.physics.hops import Field, MatrixHop, SpectralHop
from optisim.physics.numerics import einsum, power, pytree, static
from optisim.physics.platforms import by_platform
from optisim.physics.quadrature import gauss_nodes, legendre_modes
from optisim.physics.sharding import device_count, in_parts
from optisim.physics.waves import Wave

# The numbers in the fields that are computed together, on a CPU and on an accelerator.
ENTRIES_AT_ONCE = 2**19, 2**25
# A gradient that would keep more numbers than this computes the fields again instead.
KEPT_ENTRIES = 2**25


@pytree
class DirectStart:
    """The fields of the near regions' points, computed afresh in two floats: if they move, or a table is large."""

    # Coordinates in wavelengths as `Wave.split` gives them, along y and x: by (node, site) and by (site, node).
    near: list[Float[Array, "_ _ 2 3"]]
    aperture: list[Float[Array, "_ _ 2 3"]]
    projection: list[Complex[Array, "_ _ _"]]
    wavelength_um: Float[Array, ""]
    obliquity: int = static()

    def from_point(self, row: Any, column: Any, y_node: Any, x_node: Any, move_um: Any = 0.0) -> Field:
        point = self.near[0][y_node, row] + self.near[1][x_node, column]
        point = point.at[1, :2].add(move_um / self.wavelength_um)
        nodes = self.aperture[0][:, :, None, None] + self.aperture[1]
        field = Wave(1.0, self.obliquity).between(point[None], nodes.reshape(-1, 2, 3)).reshape(nodes.shape[:4])
        return einsum("yma,yaxb,xnb->mnyx", self.projection[0], field, self.projection[1]) / self.wavelength_um


@pytree
class Crossing:
    """One wavelength's tables: from the near regions to the first layer, and across each further gap."""

    start: MatrixHop | DirectStart
    hops: list[MatrixHop | SpectralHop]


@pytree
class AreaSum:
    """What all wavelengths share. Lists hold y and then x.

    Attributes:
      near_index, far_index: each region's row and column.
      near_weight: of each node within a near region.
      far_weight: of each (channel, site) in the mean over each far row or column.
      near_drawn, far_drawn: how many of the nodes, and of the channels, one call uses.
      backwards: whether the near regions are the detectors.
      reads: what is averaged over a far region: the intensity, the field, or a "real" field that is an intensity.
      cell_um: for apertures that move, the side of the cells that the modes span and that of an aperture.
      field_entries: the numbers in one field at its largest.
    """

    near_index: list[Int[Array, " near"]]
    near_weight: list[Float[Array, " _"]]
    far_index: list[Int[Array, " far"]]
    far_weight: list[Float[Array, "_ _ _"]]
    near_drawn: tuple[int, ...] = static()
    far_drawn: tuple[int, ...] = static()
    backwards: bool = static()
    reads: str = static()
    cell_um: tuple[float, float] = static()
    field_entries: int = static()

    def at_wavelength(
        self, crossing: Crossing, masks: Array, key: PRNGKeyArray, aperture_move_um: Any, detector_move_um: Any
    ) -> Array:
        """The mean intensity by (surface, near, far). If it `reads` the field, that by (node, surface, near, far)."""
        near_key, far_key = jax.random.split(key)
        surfaces, near = len(masks), len(self.near_index[0])
        hops, far_weight = self._drawn_channels(crossing.hops, far_key)
        nodes, weights = self._drawn_nodes(near_key)
        windows = self._windows(crossing, aperture_move_um)
        shared = crossing.start, hops, far_weight, self.far_index, masks[:, :: -1 if self.backwards else 1], windows
        port = np.arange(surfaces * near)
        ports = [jnp.asarray(port // near), *(index[port % near] for index in self.near_index)]
        moves = [] if detector_move_um is None else [detector_move_um[port % near]]
        keep = port.size * len(weights) * self.field_entries * masks.shape[1] <= KEPT_ENTRIES

        def on_device(ports: list[Array], nodes: list[Array], shared: Any) -> Array:
            start, hops, *rest = shared
            carries, count = [hop.ready() for hop in hops], len(ports[0])
            most = max(1, by_platform(*ENTRIES_AT_ONCE) // self.field_entries)
            size = -(-count // -(-count // most))
            padded = np.minimum(np.arange(count + -count % size), count - 1).reshape(-1, size)

            @jax.vmap
            def arriving(port: list[Array], node: list[Array]) -> Array:
                surface, row, column, *move = port
                return self._arriving(start.from_point(row, column, *node, *move), surface, carries, *rest)

            def some(pair: Any) -> Array:
                return (arriving if keep else jax.checkpoint(arriving))(*pair)

            def at_node(node: list[Array]) -> Array:
                chunks = jax.tree.map(lambda array: array[padded], (ports, node))
                return jax.lax.collapse(jax.lax.map(some, chunks), 0, 2)[:count]

            if self.reads == "field":
                return jax.lax.map(at_node, nodes) * jnp.sqrt(weights)[:, None, None]
            empty = jnp.zeros((count, len(self.far_index[0])))
            return jax.lax.scan(lambda sum, n: (sum + n[1] * at_node(n[0]), None), empty, (nodes, weights))[0][None]

        arguments: Any = ports + moves, [node[:, port % near] for node in nodes], shared
        axes = [0] * len(arguments[0]), [1, 1], jax.tree.map(lambda _: None, shared)
        found = in_parts(on_device, arguments, axes, 1) if device_count() > 1 else on_device(*arguments)
        found = found[:, : port.size].reshape(len(found), surfaces, near, -1)
        return found if self.reads == "field" else found[0]

    def finish(self, total: Array) -> Array:
        """From the sum over the spectrum to (surfaces, sources, detectors)."""
        return total.swapaxes(-1, -2) if self.backwards else total

    def _arriving(
        self, field: Field, surface: Array, carries: list, weights: list, index: list, masks: Array, windows: list
    ) -> Array:
        for mask, carry, window in zip(masks[surface], carries, windows, strict=True):
            field = einsum("yxpm,mnyx,yxqn->pqyx", window[0], field, window[1]) if window else field
            field = carry(field * mask)
        if self.reads == "field":
            return field[0, 0, index[0], index[1]]
        intensity = field.real if self.reads == "real" else power(field)
        return einsum("apy,pyb->ab", weights[0], einsum("pqyx,bqx->pyb", intensity, weights[1]))[index[0], index[1]]

    def _drawn_channels(self, hops: list, key: PRNGKeyArray) -> tuple[list, list]:
        """The last hop and the far weights for the channels in use."""
        tables, weights = [], []
        axes = zip((hops[-1].y, hops[-1].x), self.far_weight, self.far_drawn, jax.random.split(key), strict=True)
        for table, weight, drawn, own_key in axes:
            if drawn < (count := weight.shape[1]):
                chosen = _stratified(own_key, count, drawn, ())
                table, weight = table[:, :, chosen], weight[:, chosen] * (count / drawn)
            tables.append(table)
            weights.append(weight)
        return [*hops[:-1], replace(hops[-1], y=tables[0], x=tables[1])], weights

    def _drawn_nodes(self, key: PRNGKeyArray) -> tuple[list[Array], Array]:
        """Each near region's nodes along y and x by (pair, region), and each pair's weight."""
        nodes, weights, regions = [], [], len(self.near_index[0])
        pairs = np.indices(self.near_drawn).reshape(2, -1)
        for weight, drawn, pair, own_key in zip(
            self.near_weight, self.near_drawn, pairs, jax.random.split(key), strict=True
        ):
            nodes.append(_stratified(own_key, len(weight), drawn, (regions,))[pair])
            weights.append((weight if drawn == len(weight) else jnp.full(drawn, 1 / drawn))[pair])
        return nodes, math.prod(weights)  # type: ignore[return-value]

    def _windows(self, crossing: Crossing, move_um: Any) -> list[list[Array]]:
        """For each layer, the matrices along y and x by which a moved aperture mixes its cell's modes."""
        if move_um is None:
            return [[] for _ in crossing.hops]

        def window(modes: int, move_um: Array) -> Array:
            (nodes, weights), (cell_um, width_um) = gauss_nodes(modes), self.cell_um
            values = jnp.stack(legendre_modes(modes, (move_um[..., None] + width_um * nodes) / cell_um), axis=-1)
            return einsum("yxam,a,yxan->yxmn", values, weights, values)

        return [
            [window(hop.y.shape[1], move_um[..., 1]), window(hop.x.shape[1], move_um[..., 0])] for hop in crossing.hops
        ]


def _stratified(key: PRNGKeyArray, count: int, drawn: int, shape: tuple[int, ...]) -> Array:
    """`drawn` evenly spaced indices from a random start, by (drawn, *shape). Each of the `count` is equally likely."""
    start = jax.random.randint(key, shape, 0, count) if drawn < count else jnp.zeros(shape, int)
    return jnp.add.outer(jnp.arange(drawn) * count, start) // drawn
