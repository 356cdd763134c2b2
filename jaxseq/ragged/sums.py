"""Sums that keep their precision, however many terms they have."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Bool

from jaxseq.core.checks import require
from jaxseq.core.numerics import accumulation_dtype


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


def check_overflow(caller: str, total: Array, fitting: Bool[Array, ""] | None) -> None:
    """Raises if `add_up` is known to have overflowed."""
    if fitting is not None:
        message = f"{caller}: a sum does not fit in {total.dtype}. Cast to a wider dtype first."
        require(fitting, message, error=ValueError)
