"""Encodings of position. `Ragged.positions` restarts in each sequence."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.core.checks import Axes, as_array, check_sizes, is_traced
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype, compute_dtype

_TICK = 2 * np.pi / 2**32
"""An angle so small that int32 arithmetic on ticks wraps exactly at each whole turn."""


def sinusoidal_encoding(
    positions: Int[Array, "*shape"],
    features: int,
    *,
    base: float = 10_000.0,
    dtype: DTypeLike = jnp.float32,
) -> Float[Array, "*shape features"]:
    """Maps `positions` `[...]` to `[..., features]`: sines in even places, cosines in odd ones.

    Example:
        >>> x = jaxseq.Ragged(jnp.zeros((3, 2)), [2, 1])
        >>> jaxseq.sinusoidal_encoding(x.positions, 2)[:, 1] == 1  # Where a sequence starts.
        Array([ True, False,  True], dtype=bool)
    """
    axes = Axes("sinusoidal_encoding")
    check_sizes(axes.caller, features=features)
    _check_positions(axes, positions, "...")
    frequencies = _geometric(axes.caller, base, features).repeat(2)[:features]
    return _sinusoids(positions, _Frequencies.of(frequencies), compute_dtype(dtype))


def rotary_encoding(
    x: Float[Array, "rows heads dim"],
    positions: Int[Array, " rows"],
    *,
    base: float | None = None,
    frequencies: Sequence[float] | np.ndarray | Array | None = None,
) -> Float[Array, "rows heads dim"]:
    """Rotates each head of `x` by its position, pairing the head's two halves.

    Args:
        x: `[rows, heads, dim]`.
        positions: `[rows]`.
        base: Pair `i` turns by `base ** (-2 * i / dim)` radians a position. It defaults to 10,000.
        frequencies: In place of `base`, the radians a position of each pair, `[dim / 2]`.
    """
    axes = Axes("rotary_encoding")
    axes.check("x", x, "rows heads dim")
    _check_positions(axes, positions, "rows")
    if axes["dim"] % 2:
        raise ValueError(f"rotary_encoding: the head width must be even, got {axes['dim']}.")
    if frequencies is None:
        frequencies = _geometric(axes.caller, 10_000.0 if base is None else base, axes["dim"])
    elif base is not None:
        raise ValueError("rotary_encoding: pass `base` or `frequencies`, not both.")
    radians = as_array(frequencies)
    axes.bind("pairs", axes["dim"] // 2, "x")
    axes.check("frequencies", radians, "pairs")
    return _rotate(x, positions, _Frequencies.of(radians))


class _Frequencies(NamedTuple):
    """Radians a position, as whole ticks and a small remainder.

    In float32, a position of 100,000 times a frequency would be wrong by 0.004 radians. Its product
    with the ticks is exact, and its product with the remainder is small.
    """

    ticks: Int[Array | np.ndarray, " pairs"]
    remainder: Float[Array | np.ndarray, " pairs"]

    @classmethod
    def of(cls, radians: Array | np.ndarray) -> _Frequencies:
        if is_traced(radians):
            return _split_traced(jnp.asarray(radians))
        radians = np.asarray(radians, np.float64)
        ticks = np.nan_to_num(radians / _TICK).round()
        return cls((ticks % 2**32).astype(np.uint32).view(np.int32), radians - ticks * _TICK)

    def angles(self, positions: Array, dtype: DTypeLike) -> Array:
        """`[..., pairs]`, in at least float32."""
        dtype = accumulation_dtype(dtype)
        positions, shape = positions[..., None], (*positions.shape, self.ticks.shape[0])
        ticks = positions.astype(jnp.int32) * jnp.broadcast_to(self.ticks, shape)
        exact = self.remainder.dtype if positions.dtype.itemsize == 8 else dtype
        rest = positions.astype(exact) * jnp.broadcast_to(self.remainder.astype(exact), shape)
        return (ticks.astype(dtype) * _TICK + rest).astype(dtype)


@compiled()
def _split_traced(radians: Array) -> _Frequencies:
    """Without float64, it takes off multiples of 2**20 ticks, in two parts to lose no digits."""
    radians, unit = radians.astype(accumulation_dtype(radians.dtype)), 2**20 * _TICK
    count, head = jnp.round(radians / unit), round(unit * 2**20) / 2**20
    remainder = (radians - count * head) - count * (unit - head)
    return _Frequencies(count.astype(jnp.int32) * 2**20, remainder)


@compiled("dtype")
def _sinusoids(positions: Array, frequencies: _Frequencies, dtype: DTypeLike) -> Array:
    angles = frequencies.angles(positions, dtype)
    even = jnp.broadcast_to(np.arange(angles.shape[-1]) % 2 == 0, angles.shape)
    return jnp.where(even, jnp.sin(angles), jnp.cos(angles)).astype(dtype)


@compiled()
def _rotate(x: Array, positions: Array, frequencies: _Frequencies) -> Array:
    angles = frequencies.angles(positions[:, None], x.dtype)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    real, imaginary = jnp.split(x.astype(angles.dtype), 2, axis=2)
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return jnp.concatenate(turned, axis=2).astype(x.dtype)


def _geometric(caller: str, base: float, width: int) -> np.ndarray:
    if is_traced(base) or not base > 0:
        raise ValueError(f"{caller}: `base` must be a positive static number, got {base}.")
    return float(base) ** -(np.arange(0, width, 2) / width)


def _check_positions(axes: Axes, positions: Array, shape: str) -> None:
    axes.check("positions", positions, shape, jnp.integer)
    if isinstance(positions, np.ndarray):  # Without 64-bit mode, JAX would wrap large ones.
        dtype = jax.dtypes.canonicalize_dtype(positions.dtype)
        if (positions.astype(dtype) != positions).any():
            raise ValueError(f"{axes.caller}: `positions` must fit in {dtype}.")
