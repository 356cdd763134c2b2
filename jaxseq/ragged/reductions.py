"""Operations that combine the tokens of each innermost sequence."""

from functools import partial
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.checks import Axes, as_array, check_choice, invalidate
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype, compute_dtype
from jaxseq.ragged import levels, sums
from jaxseq.ragged.array import Ragged, innermost_of, replace_innermost, segments_of
from jaxseq.ragged.forms import RaggedForm, check_alike, check_tokens
from jaxseq.ragged.segments import (
    Segments,
    add_rows,
    merge_axes,
    peek_rows,
    poison,
    select_rows,
    take_rows,
)
from jaxseq.ragged.structure import with_tokens

type PoolMode = Literal["sum", "mean", "sqrt", "max", "min", "first", "last"]


def sequence_pool(x: Ragged, mode: PoolMode) -> Any:
    """Reduces each sequence of tokens `[...]` to one, which removes a level.

    A batch of depth 1 gives an array `[batch, ...]`, and a deeper one gives a `Ragged`. `"sqrt"`
    divides the sum by the root of the length. An empty sequence gives zero.

    Example:
        >>> jaxseq.sequence_pool(jaxseq.Ragged.from_list([[1.0, 2.0], [], [5.0]]), "mean").tolist()
        [1.5, 0.0, 5.0]
    """
    check_choice("sequence_pool", "mode", mode, get_args(PoolMode.__value__))
    pooled, fitting = _pool(innermost_of(Axes("sequence_pool"), "x", x), mode)
    sums.check_overflow("sequence_pool", pooled, fitting)
    return replace_innermost(x, pooled)


def sequence_cumsum(x: Ragged) -> Ragged:
    """Replaces each token `[...]` by the sum of its sequence up to it.

    Example:
        >>> jaxseq.sequence_cumsum(jaxseq.Ragged.from_list([[1, 2, 3], [], [4, 5]]))
        Ragged([[1, 3, 6], [], [4, 9]], dtype=int32, capacity=5)
    """
    totals, fitting = _cumsum(innermost_of(Axes("sequence_cumsum"), "x", x))
    sums.check_overflow("sequence_cumsum", totals, fitting)
    return with_tokens(x, totals)


def sequence_softmax(x: Ragged) -> Ragged:
    """Normalises float tokens `[...]` along each sequence, each feature on its own."""
    inner = innermost_of(Axes("sequence_softmax"), "x", x, kind=jnp.floating)
    return x.with_flat_values(_softmax(inner))


def sequence_scatter(base: Any, indices: Ragged, updates: Ragged) -> jax.Array:
    """Adds each sequence's `updates` to its row of `base` `[batch, width, ...]`, at its `indices`.

    `indices` has integer tokens, and `updates` has the same lengths and tokens `[...]`.

    Example:
        >>> indices = jaxseq.Ragged.from_list([[2, 2], [0]])
        >>> updates = jaxseq.Ragged.from_list([[1.0, 2.0], [5.0]])
        >>> jaxseq.sequence_scatter(jnp.zeros((2, 3)), indices, updates).tolist()
        [[0.0, 0.0, 3.0], [5.0, 0.0, 0.0]]
    """
    axes, base = Axes("sequence_scatter"), as_array(base, "sequence_scatter", "base")
    token = " ".join(f"axis{axis}" for axis in range(2, base.ndim))
    axes.check("base", base, f"batch width {token}", None)
    indices = innermost_of(axes, "indices", indices, "", jnp.integer)
    updates = innermost_of(axes, "updates", updates, token)
    if compute_dtype(None, base, updates.values) != compute_dtype(None, base):
        raise TypeError(
            f"sequence_scatter: `updates` of {updates.values.dtype} do not fit in a `base` of "
            f"{base.dtype}."
        )
    valid = check_alike(axes, ("indices", "updates"), RaggedForm(indices), RaggedForm(updates))
    valid &= check_tokens(axes, "indices", RaggedForm(indices), axes["width"])
    indices = with_tokens(indices, indices.values, invalidate(indices.lengths, valid))
    added, fitting = _scatter(base, indices, updates)
    sums.check_overflow(axes.caller, added, fitting)
    return added


def sum_rows(values: Array, segments: Segments) -> Array:
    """Sums each sequence's rows, in at least 32 bits."""
    return segments.sum(values.astype(sums.sum_dtype(values.dtype)))


@compiled("mode")
def _pool(x: Ragged, mode: PoolMode) -> tuple[Array, Array | None]:
    values, segments, fitting = x.values, segments_of(x), None
    lengths, filled = segments.lengths, segments.lengths > 0
    if mode in ("first", "last"):
        pooled = take_rows(values, segments.starts + (mode == "last") * (lengths - 1), filled)
    elif mode in ("max", "min"):
        pooled = select_rows(filled, _extreme(values, segments, mode))
    elif mode == "sum":
        pooled, fitting = sums.add_up(segments.sum, values)
    else:
        pooled = sums.add_as_floats(segments.sum, values)
        counts = jnp.maximum(lengths, 1).astype(jnp.finfo(pooled.dtype).dtype)
        counts = counts if mode == "mean" else jnp.sqrt(counts)
        pooled /= jnp.expand_dims(counts, tuple(range(1, values.ndim)))
        pooled = sums.round_like(pooled, values)
    return poison(pooled, segments.valid), fitting


@compiled()
def _cumsum(x: Ragged) -> tuple[Array, Array | None]:
    segments = segments_of(x)
    # Each spare row is a sum of its own, which is zero.
    add = partial(sums.running_sums, restarts=(segments.positions == 0) | ~segments.live)
    totals, fitting = sums.add_up(add, select_rows(segments.live, x.values))
    return poison(totals, segments.valid), fitting


@partial(jax.custom_jvp, nondiff_argnums=(2,))
def _extreme(values: Array, segments: Segments, mode: str) -> Array:
    batch = segments.lengths.shape[0]
    if batch == 0:
        return values[:0]
    reduce = jax.ops.segment_max if mode == "max" else jax.ops.segment_min
    return reduce(values, segments.ids, batch, indices_are_sorted=True)


@_extreme.defjvp
def _(mode: str, primals: Any, tangents: Any) -> tuple[Array, Array]:
    """Shares the gradient among ties, as JAX's own rule does with several more scatters."""
    values, segments = primals
    extreme = _extreme(*primals, mode)
    if not jnp.issubdtype(values.dtype, jnp.floating):
        return extreme, jnp.zeros(extreme.shape, jax.dtypes.float0)
    hit = values == segments.spread(extreme)
    tangent = sum_rows(jnp.where(hit, tangents[0], 0), segments)
    ties = jnp.maximum(sum_rows(hit, segments), 1).astype(tangent.dtype)
    return extreme, (tangent / ties).astype(values.dtype)


@compiled()
def _softmax(x: Ragged) -> Array:
    segments = segments_of(x)
    values = x.values.astype(accumulation_dtype(x.values.dtype))
    peak = _extreme(lax.stop_gradient(values), segments, "max")
    peak = peek_rows(jnp.maximum(peak, jnp.finfo(peak.dtype).min), segments.ids)
    weights = jnp.exp(select_rows(segments.live, values - peak, -jnp.inf))
    totals = sum_rows(weights, segments)
    weights *= segments.spread(1 / jnp.where(totals == 0, 1, totals))
    return poison(weights.astype(x.values.dtype), segments.valid)


@compiled()
def _scatter(base: Array, indices: Ragged, updates: Ragged) -> tuple[Array, Array | None]:
    segments = segments_of(indices)
    if 0 in base.shape[:2]:
        return base, None
    places = segments.ids * base.shape[1] + indices.values.astype(jnp.int32)
    places = jnp.where(segments.live, places, -1)

    def add(values: Array) -> Array:
        start = merge_axes(base).astype(values.dtype)
        plain, careful = (partial(way, start, places) for way in (add_rows, sums.add_repeatedly))
        return segments.add_with_care(plain, careful, values).reshape(base.shape)

    values = levels.resize(updates.values, indices.capacity)
    if jnp.issubdtype(base.dtype, jnp.inexact) or values.dtype == bool:
        values = values.astype(sums.sum_dtype(base.dtype))
    added, fitting = sums.add_up(add, values, None if base.dtype == bool else base.dtype)
    return poison(added.astype(base.dtype), segments.valid), fitting
