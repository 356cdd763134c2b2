"""Token-wise work that follows the tokens, however much of the buffer is spare."""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import map as tree_map
from jaxtyping import Array, Int

from jaxseq.autodiff import floats, pull_back
from jaxseq.kernels import Implementation, run_kernel
from jaxseq.loops import count_blocks, repeat
from jaxseq.numerics import add_trees, cast_like, wide_dtype, zeros_like
from jaxseq.ragged.segments import arange, select_rows


class Tokens(NamedTuple):
    """Weights, a pytree of arrays `[rows, ...]`, and how many of those rows hold a token."""

    params: Any
    xs: Any
    total: Int[Array, ""]

    @property
    def rows(self) -> int:
        return jax.tree.leaves(self.xs)[0].shape[0]


def map_tokens(
    fn: Callable[[Any, Any], Any],
    params: Any,
    xs: Any,
    total: Int[Array, ""],
    implementation: Implementation,
) -> Any:
    """Returns `fn(params, xs)` for the first `total` rows, and zeros for the rest.

    `fn` treats each row alone, is finite on a row of zeros, and closes over no tracer.
    """
    kernel, tokens = TokenMap(fn), Tokens(params, xs, total)
    return run_kernel(kernel, tokens, "reference" if tokens.rows == 0 else implementation)


@dataclasses.dataclass(frozen=True)
class TokenMap:
    """A kernel that applies `fn` to a chunk of rows at a time, and again for its gradient."""

    fn: Callable[[Any, Any], Any]

    def reference(self, tokens: Tokens) -> Any:
        return self._on(arange(tokens.rows) < tokens.total, tokens.params, tokens.xs)

    def forward(self, tokens: Tokens, *, save: bool, wide: bool) -> tuple[Any, None]:
        size = _chunk_size(tokens.rows, wide)
        if size == tokens.rows:
            return self.reference(tokens), None

        def run_chunk(index: Array, outputs: Any) -> Any:
            start, rows = _locate(index, size, tokens.rows)
            ys = self._on(rows < tokens.total, tokens.params, _read(tokens.xs, start, size))
            return _write(outputs, start, ys)

        outputs = zeros_like(jax.eval_shape(self.fn, tokens.params, tokens.xs))
        return repeat(count_blocks(tokens.total, size), run_chunk, outputs), None

    def backward(
        self, tokens: Tokens, outputs: Any, saved: None, cotangents: Any, *, wide: bool
    ) -> Any:
        size = _chunk_size(tokens.rows, wide)
        if size == tokens.rows:
            return pull_back(self.reference, (tokens,), cotangents)[0]

        def run_chunk(index: Array, carry: Any) -> Any:
            start, rows = _locate(index, size, tokens.rows)
            fn = partial(self._on, (index * size <= rows) & (rows < tokens.total))
            xs, d_ys = _read((tokens.xs, cotangents), start, size)
            d_params, d_xs = pull_back(fn, (tokens.params, xs), d_ys)
            return add_trees(carry[0], d_params), _write(carry[1], start, d_xs)

        params, xs, _ = floats(tokens)
        carry = zeros_like(params, wide_dtype), zeros_like(xs)
        # Last to first, so that the rows two chunks share end up with the earlier one's gradient.
        d_params, d_xs = repeat(count_blocks(tokens.total, size), run_chunk, carry, reverse=True)
        return floats(Tokens(cast_like(d_params, params), d_xs, tokens.total))

    def _on(self, live: Array, params: Any, xs: Any) -> Any:
        clear = partial(tree_map, partial(select_rows, live))
        return clear(self.fn(params, clear(xs)))


def _chunk_size(rows: int, wide: bool) -> int:
    """Chunks of equal size, small enough for a CPU's cache or large enough to fill a GPU."""
    if jax.export.is_symbolic_dim(rows):
        return rows
    return count_blocks(rows, count_blocks(rows, 32768 if wide else 256))


def _locate(index: Array, size: int, rows: int) -> tuple[Array, Array]:
    """A chunk's first row and all its rows. The last chunk may overlap the one before it."""
    start = jnp.minimum(index * size, rows - size)
    return start, start + arange(size)


def _read(tree: Any, start: Array, size: int) -> Any:
    read = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return tree_map(lambda leaf: read(leaf, start, size), tree)


def _write(buffers: Any, start: Array, values: Any) -> Any:
    write = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return tree_map(lambda buffer, value: write(buffer, value, start, 0), buffers, values)
