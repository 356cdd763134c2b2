"""Runs a token-wise function on the rows that hold a token."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jaxtyping import Array, Int

from jaxseq.ragged.segments import arange, select_rows


def map_rows(fn: Callable[..., Any], rows: Sequence[Array], total: Int[Array, ""]) -> Any:
    """Returns the pytree `fn(*rows)`, with zeros in all but the first `total` rows."""
    live = arange(rows[0].shape[0]) < total
    # A real token stands in for spare rows, since zeros could make the gradient NaN.
    stand_ins = (jax.lax.stop_gradient(select_rows(live[:1], x[:1], 1)) for x in rows)
    results = fn(*(select_rows(live, x, y) for x, y in zip(rows, stand_ins, strict=True)))
    return jax.tree.map(lambda y: select_rows(live, y), results)
