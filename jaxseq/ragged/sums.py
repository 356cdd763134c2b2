"""Sums that keep their precision, however many terms they have."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxseq.core.checks import require
from jaxseq.core.loops import count_blocks, known, vary_like
from jaxseq.core.numerics import accumulation_dtype
from jaxseq.ragged.segments import (
    TERMS,
    Segments,
    add_rows,
    arange,
    merge_axes,
    put_rows,
    select_rows,
    take_rows,
)


def sum_dtype(dtype: DTypeLike) -> jnp.dtype:
    """The dtype to add in, which has at least 32 bits."""
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if jnp.issubdtype(dtype, jnp.inexact):
        return accumulation_dtype(dtype)
    return dtype if dtype.itemsize >= 4 else jnp.dtype(jnp.int32)


def round_like(result: Array, values: Array) -> Array:
    """Rounds a result that was computed from floats back to their dtype."""
    return result.astype(values.dtype) if jnp.issubdtype(values.dtype, jnp.inexact) else result


def add_up(
    add: Callable[[Array], Array], values: Array, dtype: DTypeLike | None = None
) -> tuple[Array, Bool[Array, ""] | None]:
    """Runs `add`, which sums some of `values`, in at least 32 bits.

    Returns the sums and, for integers, whether all fit in `dtype`. Those that do not fit stop at
    its limits, since a traced program cannot raise.
    """
    total = add(values.astype(sum_dtype(values.dtype)))
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return round_like(total, values), None
    total = total if dtype is None else total.astype(dtype)
    limits = jnp.iinfo(total.dtype)
    # A sum that has wrapped is off by the whole range of its dtype, far more than floats round.
    error = add(values.astype(jnp.float32)) - total.astype(jnp.float32)
    wrapped = jnp.abs(error) > 2.0 ** (limits.bits - 1)
    limit = jnp.where(error > 0, total.dtype.type(limits.max), total.dtype.type(limits.min))
    return jnp.where(wrapped, limit, total), ~wrapped.any()


def add_as_floats(add: Callable[[Array], Array], values: Array) -> Array:
    """Runs `add` for a mean, whose sums are floats and so cannot overflow."""
    estimate = add(values.astype(accumulation_dtype(values.dtype)))
    if not jnp.issubdtype(values.dtype, jnp.integer):
        return estimate
    # Integers cancel exactly, and the floats tell how often their sum has wrapped around.
    exact = add(values.astype(sum_dtype(values.dtype)))
    period, wrapped = 2.0 ** jnp.iinfo(exact.dtype).bits, exact.astype(estimate.dtype)
    return wrapped + period * jnp.round((estimate - wrapped) / period)


def check_overflow(caller: str, total: Array, fitting: Bool[Array, ""] | None) -> None:
    """Raises if `add_up` is known to have overflowed."""
    if fitting is not None:
        message = f"{caller}: a sum does not fit in {total.dtype}. Cast to a wider dtype first."
        require(fitting, message, error=ValueError)


def add_repeatedly(buffer: Array, rows: Array, values: Array) -> Array:
    """`add_rows`, for `rows` that may name the same row any number of times."""
    order, distinct, runs = _group(rows)
    return add_rows(buffer, distinct, runs.sum(take_rows(values, order)))


@jax.custom_jvp
def take_repeatedly(values: Array, rows: Array) -> Array:
    """`take_rows`, with a gradient that stays precise however often a row is taken."""
    return take_rows(values, rows)


@take_repeatedly.defjvp
def _(primals: tuple[Array, Array], tangents: tuple[Array, Any]) -> tuple[Array, Array]:
    order, distinct, runs = _group(primals[1])
    ranks = put_rows(order, order, arange(order.shape[0]))
    tangent = take_rows(runs.spread_tangent(take_rows(tangents[0], distinct)), ranks)
    return take_repeatedly(*primals), tangent


def _group(rows: Array) -> tuple[Array, Array, Segments]:
    """The order that sorts `rows`, each distinct one, and its run in that order."""
    count = rows.shape[0]
    rows, order = jax.lax.sort_key_val(rows.astype(jnp.int32), arange(count))
    runs = jnp.cumsum(rows != take_rows(rows, jnp.maximum(arange(count) - 1, 0)), dtype=jnp.int32)
    lengths = add_rows(jnp.zeros(count, jnp.int32), runs, jnp.ones(count, jnp.int32))
    return order, put_rows(jnp.full(count, -1, jnp.int32), runs, rows), Segments.of(lengths, count)


def running_sums(values: Array, restarts: Bool[Array, " rows"], rows: int | None = None) -> Array:
    """The cumulative sum of `values`, which starts afresh at each of `restarts`.

    All blocks of `TERMS` rows are summed side by side. Their totals are summed in the same way,
    and carried into the blocks that follow. `rows` guesses the length where it is symbolic.
    """
    size, token = values.shape[0], values.shape[1:]
    rows = known(size, TERMS**3) if rows is None else rows
    if rows <= TERMS:
        return _scan_sums(values, restarts)[1]
    blocks = count_blocks(size, TERMS)
    places = arange(TERMS)[:, None] + TERMS * arange(blocks)[None, :]
    restarts = take_rows(restarts, places)
    totals, within = _scan_sums(take_rows(values, places), restarts)
    totals = running_sums(totals, restarts.any(0), count_blocks(rows, TERMS))
    carried = jnp.broadcast_to(take_rows(totals, arange(blocks) - 1), (TERMS, blocks, *token))
    sums = within + select_rows(jnp.cumsum(restarts, 0) == 0, carried)
    return take_rows(merge_axes(sums), arange(size) % TERMS * blocks + arange(size) // TERMS)


def _scan_sums(values: Array, restarts: Array) -> tuple[Array, Array]:
    def step(total: Array, inputs: tuple[Array, Array]) -> tuple[Array, Array]:
        total = inputs[0] + select_rows(~inputs[1], total)
        return total, total

    zeros = vary_like(jnp.zeros(values.shape[1:], values.dtype), (values, restarts))
    return jax.lax.scan(step, zeros, (values, restarts))
