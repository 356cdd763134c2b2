"""Encodings of position. `Ragged.positions` restarts in each sequence."""

from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from jaxtyping import Array, Float, Int

from jaxseq.core.checks import Axes, check_sizes
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype


@compiled("features", "base", "dtype")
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
    check_sizes("sinusoidal_encoding", features=features)
    Axes("sinusoidal_encoding").check("positions", positions, "...", jnp.integer)
    angles = _angles(positions, np.arange(features) // 2 * 2 / features, base, dtype)
    even = jnp.broadcast_to(np.arange(features) % 2 == 0, angles.shape)
    return jnp.where(even, jnp.sin(angles), jnp.cos(angles)).astype(dtype)


@compiled("base")
def rotary_encoding(
    x: Float[Array, "rows heads dim"], positions: Int[Array, " rows"], *, base: float = 10_000.0
) -> Float[Array, "rows heads dim"]:
    """Rotates `x` `[rows, heads, dim]` by `positions` `[rows]`, pairing its two halves."""
    axes = Axes("rotary_encoding")
    axes.check("x", x, "rows heads dim")
    axes.check("positions", positions, "rows", jnp.integer)
    if axes["dim"] % 2:
        raise ValueError(f"rotary_encoding: the head width must be even, got {axes['dim']}.")
    angles = _angles(positions[:, None], np.arange(0, x.shape[2], 2) / x.shape[2], base, x.dtype)
    cos = jnp.cos(angles)
    sin = jnp.sin(angles)
    real, imaginary = jnp.split(x, 2, axis=2)
    turned = real * cos - imaginary * sin, real * sin + imaginary * cos
    return jnp.concatenate(turned, axis=2).astype(x.dtype)


def _angles(positions: Array, exponents: np.ndarray, base: float, dtype: Any) -> Array:
    wide = accumulation_dtype(dtype)
    return jnp.tensordot(positions.astype(wide), jnp.asarray(base**-exponents, wide), axes=0)
