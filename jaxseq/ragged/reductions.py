"""Operations that combine the tokens of each innermost sequence."""

from functools import partial
from typing import Any, Literal, TypeAlias, get_args

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array

from jaxseq.core.checks import Axes, as_array, check_choice, invalidate
from jaxseq.core.compiling import compiled
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged import levels
from jaxseq.ragged.array import Ragged, innermost_of, replace_innermost, segments_of
from jaxseq.ragged.forms import RaggedForm, check_alike, check_tokens
from jaxseq.ragged.segments import Segments, add_rows, peek_rows, poison, select_rows, take_rows
from jaxseq.ragged.structure import with_tokens

PoolMode: TypeAlias = Literal["sum", "mean", "sqrt", "max", "min", "first", "last"]


def sequence_pool(x: Ragged, mode: PoolMode) -> Any:
    """Reduces each sequence of tokens `[...]` to one, which removes a level.

    A batch of depth 1 gives an array `[batch, ...]`, and a deeper one gives a `Ragged`. `"sqrt"`
    divides the sum by the root of the length. An empty sequence gives zero.

    Example:
        >>> jaxseq.sequence_pool(jaxseq.Ragged.from_list([[1.0, 2.0], [], [5.0]]), "mean").tolist()
        [1.5, 0.0, 5.0]
    """
    check_choice("sequence_pool", "mode", mode, get_args(PoolMode))
    return replace_innermost(x, _pool(innermost_of(Axes("sequence_pool"), "x", x), mode))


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
    axes, base = Axes("sequence_scatter"), as_array(base)
    token = " ".join(f"axis{axis}" for axis in range(2, base.ndim))
    axes.check("base", base, f"batch width {token}", None)
    indices = innermost_of(axes, "indices", indices, "", jnp.integer)
    updates = innermost_of(axes, "updates", updates, token)
    if jnp.result_type(base, updates.values) != jnp.result_type(base):
        raise TypeError(
            f"sequence_scatter: `updates` of {updates.values.dtype} do not fit in a `base` of "
            f"{base.dtype}."
        )
    valid = check_alike(axes, ("indices", "updates"), RaggedForm(indices), RaggedForm(updates))
    valid &= check_tokens(axes, "indices", RaggedForm(indices), axes["width"])
    return _scatter(
        base, with_tokens(indices, indices.values, invalidate(indices.lengths, valid)), updates
    )


def sum_rows(values: Array, segments: Segments) -> Array:
    """Sums each sequence's rows, in at least 32 bits."""
    dtype = jnp.promote_types(values.dtype, jnp.int32)
    dtype = accumulation_dtype(dtype) if jnp.issubdtype(dtype, jnp.floating) else dtype
    zeros = jnp.zeros((*segments.lengths.shape, *values.shape[1:]), dtype)
    return add_rows(zeros, segments.ids, values.astype(dtype))


@compiled("mode")
def _pool(x: Ragged, mode: PoolMode) -> Array:
    values, segments = x.values, segments_of(x)
    lengths, filled = segments.lengths, segments.lengths > 0
    if mode in ("first", "last"):
        pooled = take_rows(values, segments.starts + (mode == "last") * (lengths - 1), filled)
    elif mode in ("max", "min"):
        pooled = select_rows(filled, _extreme(values, segments, mode))
    else:
        pooled = sum_rows(values, segments)
        if mode != "sum":
            counts = jnp.maximum(lengths, 1).astype(accumulation_dtype(pooled.dtype))
            counts = counts if mode == "mean" else jnp.sqrt(counts)
            pooled /= jnp.expand_dims(counts, tuple(range(1, values.ndim)))
        if jnp.issubdtype(values.dtype, jnp.floating):
            pooled = pooled.astype(values.dtype)
    return poison(pooled, segments.valid)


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
    return extreme, (tangent / jnp.maximum(sum_rows(hit, segments), 1)).astype(values.dtype)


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
def _scatter(base: Array, indices: Ragged, updates: Ragged) -> Array:
    segments = segments_of(indices)
    if 0 in base.shape[:2]:
        return base
    added = base.at[segments.ids, indices.values].add(
        levels.resize(updates.values, indices.capacity).astype(base.dtype), mode="drop"
    )
    return poison(added, segments.valid)
