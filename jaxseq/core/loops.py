"""Loops whose trip count is data, made to behave under `vmap` and `shard_map`."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def varying_axes(tree: Any) -> frozenset[Any]:
    """The `shard_map` axes along which any leaf differs from device to device."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def vary_like[T](tree: T, other: Any) -> T:
    """Types each leaf as varying wherever `other` does. Does nothing outside `shard_map`."""
    wanted = varying_axes(other)

    def cast(leaf: jax.Array) -> jax.Array:
        missing = wanted - varying_axes(leaf)
        return lax.pcast(leaf, tuple(missing), to="varying") if missing else leaf

    return jax.tree.map(cast, tree) if wanted else tree


@jax.custom_batching.custom_vmap
def most_of_any_example(count: jax.Array) -> jax.Array:
    """`count` itself, or under `vmap` its largest value, which is then no longer mapped.

    A loop with a mapped trip count selects over its whole carry at every trip, which makes a loop
    that fills a buffer quadratic. It is cheaper to let finished examples make idle trips.
    """
    return count


@most_of_any_example.def_vmap
def _(size: int, mapped: Any, count: jax.Array) -> tuple[jax.Array, bool]:
    return most_of_any_example(count.max(initial=0)), False


def repeat[T](
    count: jax.Array, body: Callable[[jax.Array, T], T], carry: T, reverse: bool = False
) -> T:
    """Calls `body(index, carry)` for each index below `count`.

    Under `vmap` it is called for larger indices too, and must then do no harm.
    """
    count = most_of_any_example(count)

    def trip(done: jax.Array, carry: T) -> T:
        return body(count - 1 - done if reverse else done, carry)

    return lax.fori_loop(jnp.zeros_like(count), count, trip, vary_like(carry, count))


def after[T](earlier: Any, tree: T) -> T:
    """Returns `tree` unchanged, but XLA finishes it only once the floats of `earlier` exist.

    Until then it also keeps their memory. On a CPU, `lax.optimization_barrier` does neither.
    Left alone, XLA makes all of a program's buffers of zeros first, and holds them all at once.
    """
    for leaf in jax.tree.leaves(earlier):
        if jnp.issubdtype(leaf.dtype, jnp.floating) and 0 not in leaf.shape:
            corner = leaf[(0,) * leaf.ndim]
            never = corner < corner  # XLA keeps this test, and its code generator drops it.
            tree = jax.tree.map(partial(jnp.where, never), jax.tree.map(jnp.ones_like, tree), tree)
    return tree


def count_blocks(total: Any, size: Any) -> Any:
    """How many blocks of `size` it takes to hold `total`."""
    return (total + size - 1) // size


def power_of_two(size: float, least: int, most: int) -> int:
    """The largest power of two that is at most `size`, kept between `least` and `most`."""
    return max(least, min(most, 1 << max(int(size), 1).bit_length() - 1))


def known(size: Any, guess: int) -> int:
    """`size`, or `guess` where it is symbolic. For tuning only: results must not depend on it."""
    return guess if jax.export.is_symbolic_dim(size) else size
