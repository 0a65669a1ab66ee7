"""Stochastic bit streams, packed 32 to a word.

A unipolar stream stands for its share of ones, p. A bipolar one stands for 2p − 1.
"""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, ArrayLike, Float, PRNGKeyArray, UInt32

from optisim.physics.numerics import pytree, static, stored

WORD = 32
ONES = np.uint32(2**WORD - 1)
# Probabilities are rounded to this many binary digits. Eight would bias a percolation neuron visibly.
DIGITS = 16


@pytree
class Stream:
    """An array of bit streams, each `bits` long. Bit t is bit t % 32 of word t // 32, and spare bits are zero."""

    words: UInt32[Array, "*streams words"]
    bits: int = static()


def word_count(bits: int) -> int:
    """The number of 32-bit words that hold a stream of this length."""
    if not 0 < bits < 2**31:
        raise ValueError(f"a stream needs from 1 to 2³¹ − 1 bits, not {bits}")
    return -(-bits // WORD)


def used_bits(word_index: Array, bits: int) -> UInt32[Array, "..."]:
    """The mask of each word of a stream: ones at the bits in use, and zeros past the stream's end."""
    whole, spare = divmod(bits, WORD)
    return jnp.where(word_index < whole, ONES, jnp.where(word_index == whole, np.uint32(2**spare - 1), np.uint32(0)))


def trimmed(words: Array, bits: int) -> Stream:
    """A `Stream` of these words, with everything after the first `bits` set to zero."""
    return Stream(words & used_bits(jnp.arange(words.shape[-1]), bits), bits)


def _scrambled(word: Array) -> Array:
    """MurmurHash3's finaliser: a bijection in which each input bit flips half of the output's."""
    word = (word ^ word >> 16) * np.uint32(0x85EBCA6B)
    word = (word ^ word >> 13) * np.uint32(0xC2B2AE35)
    return word ^ word >> 16


def random_words(key: PRNGKeyArray | UInt32[Array, " 2"], p: Array, shape: tuple[int, ...]) -> UInt32[Array, "..."]:
    """Words whose bits are each one with probability `p`, which broadcasts to `shape`.

    Going through p's binary digits from the last, a one ORs in a fair random word and a zero ANDs it. The fair
    words are keyed hashes of a counter, since sixteen draws from JAX's generator would cost more than the optics.
    """
    salts = jax.random.bits(key, (DIGITS + 1,), jnp.uint32)
    counter = _scrambled(jnp.arange(math.prod(shape), dtype=jnp.uint32).reshape(shape) ^ salts[DIGITS])
    level = jnp.round(jnp.clip(jax.lax.stop_gradient(p), 0, 1) * 2**DIGITS).astype(jnp.uint32)
    words = jnp.zeros(shape, jnp.uint32)
    for digit in range(DIGITS):
        fair, one = _scrambled(counter + salts[digit]), -(level >> digit & 1)
        words = words & fair | one & (words | fair)
    return words | -(level >> DIGITS)


def encode(key: PRNGKeyArray | UInt32[Array, " 2"], value: ArrayLike, bits: int, *, bipolar: bool = False) -> Stream:
    """Encode numbers as independent random bit streams (stochastic computing).

    Args:
      key: a JAX random key.
      value: in [0, 1], or in [−1, 1] if `bipolar`.
      bits: the length of each stream.
      bipolar: whether a bit is one with probability p = (value + 1)/2. Otherwise p = value.

    Returns:
      A stream for each element of `value`. Its p is rounded to 16 binary digits.
    """
    p = (jnp.asarray(value, float) + 1) / 2 if bipolar else jnp.asarray(value, float)
    return stored(trimmed(random_words(key, p[..., None], (*p.shape, word_count(bits))), bits))


def share_of(ones: Array, bits: int) -> Array:
    """ones / bits, and exactly 1 for a full stream, which XLA's multiplication by the reciprocal can miss."""
    return jnp.where(ones == bits, 1.0, ones.astype(float) / bits)


def decode(stream: Stream, *, bipolar: bool = False) -> Float[Array, "..."]:
    """The number that each stream encodes: its fraction of ones p, or 2p − 1 if `bipolar`."""
    p = share_of(jax.lax.population_count(stream.words).sum(axis=-1), stream.bits)
    return 2 * p - 1 if bipolar else p


def multiply(a: Stream, b: Stream, *, bipolar: bool = False) -> Stream:
    """Multiply the numbers in two independent streams of equal length: bitwise AND, or XNOR if `bipolar`."""
    if a.bits != b.bits:
        raise ValueError(f"cannot multiply streams of {a.bits} and {b.bits} bits")
    return trimmed(~(a.words ^ b.words), a.bits) if bipolar else Stream(a.words & b.words, a.bits)


def pack(bits: ArrayLike) -> Stream:
    """Pack booleans of shape (..., bits) into a `Stream`, whose words have the shape (..., ⌈bits/32⌉)."""
    bits = jnp.asarray(bits, jnp.uint32)
    count = bits.shape[-1]
    padded = jnp.pad(bits, [(0, 0)] * (bits.ndim - 1) + [(0, -count % WORD)]).reshape(*bits.shape[:-1], -1, WORD)
    return Stream(jnp.sum(padded << np.arange(WORD, dtype=np.uint32), axis=-1, dtype=jnp.uint32), count)


def unpack(stream: Stream) -> Array:
    """A stream's bits as booleans of shape (..., bits). The inverse of `pack`."""
    bits = stream.words[..., None] >> np.arange(WORD, dtype=np.uint32) & 1
    return bits.reshape(*stream.words.shape[:-1], -1)[..., : stream.bits] == 1
