"""Checks inputs, and makes a call outside `jit` a few compiled programs of few shapes."""

import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq import LengthError, Ragged, nn


def is_traced(*trees: object) -> bool:
    """Whether any value in `trees` is unknown until the program runs."""
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))


def is_staged(*trees: object) -> bool:
    """Whether this call is part of a larger program. Under `jit`, even `-0` is not computed yet."""
    return is_traced(trees, jax.lax.neg(0))


def check_ids(
    name: str, ids: Ragged, count: int, max_length: int | None = None, *, like: Ragged | None = None
) -> Ragged:
    """Returns `ids` as int32. Traced ones that are out of range are left to become NaN.

    With `like`, they must have that batch's lengths, and get its capacity.
    """
    if not isinstance(ids, Ragged):
        raise TypeError(
            f"`{name}` must be a Ragged, got {type(ids).__name__}. `model.tokenize`, "
            "`Ragged.from_list` and `jaxseq.from_attention_mask` each make one."
        )
    if ids.depth != 1:
        raise ValueError(f"`{name}` must have one level, got {ids.depth}. Pass its `innermost`.")
    values, lengths = ids.values, ids.lengths
    if values.ndim != 1 or not (jnp.issubdtype(values.dtype, jnp.integer) or values.size == 0):
        raise TypeError(f"`{name}` must be integers [rows], got {values.dtype} {values.shape}.")
    if not is_traced(lengths):
        lengths = np.asarray(lengths)
        if max_length is not None and lengths.max(initial=0) > max_length:
            raise LengthError(
                f"Sequence {lengths.argmax()} of `{name}` has {lengths.max()} tokens, but the "
                f"model has positions for {max_length}."
            )
        if not is_traced(values):
            used = np.asarray(values)[: lengths.sum()]
            if (unknown := used[(used < 0) | (used >= count)]).size:
                raise ValueError(f"`{name}` holds {unknown[0]}, but must be in 0 to {count - 1}.")
    if is_traced(values) and values.dtype.itemsize == 8:  # Narrowing must not wrap into range.
        values = jnp.minimum(jnp.maximum(values, -1 if values.dtype.kind == "i" else 0), count)
    ids = ids.with_flat_values(values.astype(np.int32))
    if like is None:
        return ids
    if is_traced(ids, like):
        same = len(ids) == len(like) and jnp.all(ids.lengths == like.lengths)
        return ids.with_flat_values(jnp.where(same, ids.values, -1)).with_capacity(like.capacity)
    if not np.array_equal(ids.lengths, like.lengths):
        raise LengthError(f"`{name}` must have the lengths of `ids`.")
    return ids.with_capacity(like.capacity)


def call_rounded(fn: Callable[..., Any], *batches: Ragged | None, **options: Any) -> Any:
    """Returns `fn(*batches, **options)`: an array `[batch, ...]`, or tokens like the first batch.

    Outside `jit`, capacities and batch sizes are rounded up, so that a new batch seldom compiles.
    """
    first = batches[0]
    assert first is not None
    if is_staged(batches):
        return fn(*batches, **options)
    result = fn(*(None if x is None else round_up(x) for x in batches), **options)
    if isinstance(result, Ragged):
        return first.with_flat_values(first_rows(result.values, first.capacity))
    return first_rows(result, len(first))


def run_stack(stack: Any, x: Ragged, *memory: Ragged, **options: Any) -> Ragged:
    """Returns `stack(x, *memory, **options)`. Outside `jit`, its layers share one program."""
    if not goes_by_layer(stack):
        return run(operator.call, stack, x, *memory, **options)
    for layer in stack.layers:
        x = run(operator.call, layer, x, *memory, **options)
    return x if stack.norm is None else run(_normalize, stack.norm, x)


def goes_by_layer(stack: Any) -> bool:
    """Whether to call a stack's layers one by one. Compiling takes time for each layer it sees."""
    kind = _LAYERS.get(type(stack))
    if kind is None or is_staged():
        return False
    return all(type(x) is kind and x.is_causal == stack.is_causal for x in stack.layers)


_LAYERS = {
    nn.TransformerEncoder: nn.TransformerEncoderLayer,
    nn.TransformerDecoder: nn.TransformerDecoderLayer,
}


def _normalize(norm: Callable[[jax.Array], jax.Array], x: Ragged) -> Ragged:
    return x.map(lambda rows: norm(rows).astype(rows.dtype))


def run(
    fn: Callable[..., Any], *args: Any, static: tuple[tuple[str, Any], ...] = (), **options: Any
) -> Any:
    """Calls `fn(*args, **options, **dict(static))` as one compiled program.

    Like `nnx.jit`, it keeps what modules change in their state. But that would return every
    weight as well, and so copy it at each call.
    """
    if is_staged():
        return fn(*args, **options, **dict(static))
    if "deterministic" in options:
        static += (("deterministic", options.pop("deterministic")),)
    result, changed = _call(fn, static, args, options)
    variables = _variables((args, options)) if changed else []
    for index, value in changed.items():
        variables[index].set_raw_value(value)
    return result


@partial(jax.jit, static_argnums=(0, 1))
def _call(fn: Any, static: Any, args: Any, options: Any) -> tuple[Any, dict[int, Any]]:
    before = [x.get_raw_value() for x in _variables((args, options))]
    result = fn(*args, **options, **dict(static))
    after = [x.get_raw_value() for x in _variables((args, options))]
    if len(after) != len(before):
        raise TypeError("A part of this model adds variables as it runs. Call it under `nnx.jit`.")
    return result, {index: x for index, x in enumerate(after) if x is not before[index]}


def _variables(tree: object) -> list[nnx.Variable]:
    leaves = jax.tree.leaves(tree, is_leaf=lambda x: isinstance(x, nnx.Variable))
    return [x for x in leaves if isinstance(x, nnx.Variable)]


def round_up(x: Ragged) -> Ragged:
    """The same sequences and some empty ones, in a capacity that is a power of two."""
    lengths = np.zeros(next_power_of_two(len(x)), np.int32)
    lengths[: len(x)] = x.lengths
    values = np.zeros((next_power_of_two(max(x.capacity, 16)), *x.values.shape[1:]), x.dtype)
    values[: x.capacity] = x.values
    return Ragged(values, lengths, capacity=len(values))


def next_power_of_two(size: int) -> int:
    return 1 << max(size - 1, 0).bit_length()


def first_rows(x: jax.Array, count: int) -> jax.Array:
    return x if count == x.shape[0] else x[:count]
