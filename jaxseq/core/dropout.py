"""Dropout from a hash of each entry's coordinates.

A kernel can therefore redraw any block's mask in its backward pass, whatever its block sizes, and
the mask costs a few integer operations where JAX's generator would rival the matrix products.
"""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, UInt32

from jaxseq.core.checks import check_rate


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Noise:
    """A dropout rate and a seed, which is `None` when nothing is dropped."""

    seed: UInt32[Array, "*coordinates"] | None = None
    rate: float = dataclasses.field(default=0.0, metadata={"static": True})

    @classmethod
    def of(cls, caller: str, rate: float, key: Array | None) -> Noise:
        """Checks a caller's `dropout_rate` and `dropout_key`."""
        check_rate(caller, "dropout_rate", rate)
        if rate == 0:
            return cls()
        if key is None:
            raise ValueError(f"{caller}: a `dropout_rate` of {rate} needs a `dropout_key`.")
        return cls(jax.random.bits(key, (), jnp.uint32), rate)

    def at(self, *coordinates: Any) -> Noise:
        """An independent seed for each combination of integer coordinates, which broadcast."""
        if self.seed is None:
            return self
        seed = self.seed
        for coordinate in coordinates:
            seed = _scramble(seed + jnp.asarray(coordinate, jnp.uint32) * jnp.uint32(0x9E3779B9))
        return Noise(seed, self.rate)

    def drop(self, x: Array) -> Array:
        """Drops entries of `x`, whose shape the seed has, and rescales the rest."""
        if self.seed is None:
            return x
        if self.rate == 1:
            return x * 0
        keep = self.seed >= jnp.uint32(self.rate * 2**32)
        return jnp.where(keep, x * (1 / (1 - self.rate)), 0)

    def drop_rows(self, x: Array, rows: Array | None = None) -> Array:
        """Drops entries of `x` `[rows, features]`. `rows` numbers them, from 0 by default."""
        if self.seed is None:
            return x
        rows = jnp.arange(x.shape[0]) if rows is None else rows
        return self.at(rows[:, None], jnp.arange(x.shape[1])[None, :]).drop(x)


def _scramble(bits: Array) -> Array:
    """MurmurHash3's 32-bit finalizer: every input bit flips each output bit half the time."""
    bits = (bits ^ (bits >> 16)) * jnp.uint32(0x85EBCA6B)
    bits = (bits ^ (bits >> 13)) * jnp.uint32(0xC2B2AE35)
    return bits ^ (bits >> 16)
