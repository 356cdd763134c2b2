"""Token-wise work that computes on the tokens alone, and only clears the spare rows."""

import dataclasses
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import lax
from jax.tree import map as tree_map
from jaxtyping import Array, Int

from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.backends import Implementation, run_kernel
from jaxseq.core.loops import after, count_blocks, known, most_of_any_example, repeat
from jaxseq.core.numerics import accumulation_dtype, add_trees, cast_like, zeros_like
from jaxseq.ragged.segments import arange, select_rows


class Tokens(NamedTuple):
    """Weights, a pytree of arrays `[rows, ...]`, and how many of those rows hold a token."""

    params: Any
    xs: Any
    total: Int[Array, ""]

    @property
    def rows(self) -> int:
        return jax.tree.leaves(self.xs)[0].shape[0]


Stage: TypeAlias = Callable[[Any, Any], Any]
"""`(params, rows) -> rows`. It treats each row alone, is finite on zeros, and holds no tracer."""


def map_tokens(
    fn: Stage,
    params: Any,
    xs: Any,
    total: Int[Array, ""],
    implementation: Implementation,
    then: Stage | None = None,
) -> Any:
    """Returns `fn(params, xs)` for the first `total` rows, and zeros for the rest.

    `then` goes on from `fn`'s results. The backward pass reads those instead of redoing them.
    """
    kernel, tokens = TokenMap((fn,) if then is None else (fn, then)), Tokens(params, xs, total)
    return run_kernel(kernel, tokens, "reference" if tokens.rows == 0 else implementation)


@dataclasses.dataclass(frozen=True)
class TokenMap:
    """A kernel that applies its stages to a chunk of rows at a time, and again for its gradient."""

    stages: tuple[Stage, ...]

    def apply(self, params: Any, xs: Any) -> list[Any]:
        """Returns the results of every stage."""
        return list(accumulate(self.stages, lambda ys, stage: stage(params, ys), initial=xs))[1:]

    def reference(self, tokens: Tokens) -> Any:
        live = arange(tokens.rows) < tokens.total
        return _on_live(self.apply, live, tokens.params, tokens.xs)[-1]

    def forward(self, tokens: Tokens, *, save: bool, wide: bool) -> tuple[Any, list[Any]]:
        def fn(params: Any, xs: Any) -> tuple[Any, list[Any]]:
            *between, ys = self.apply(params, xs)
            return ys, between if save else []

        if not (runs := _runs(tokens, wide, large_too=True)):
            return _on_live(fn, arange(tokens.rows) < tokens.total, tokens.params, tokens.xs)

        def run_chunk(run: _Run, index: Array, outputs: Any) -> Any:
            start, rows = run.locate(index, tokens.rows)
            ys = _on_live(fn, rows < tokens.total, tokens.params, _read(tokens.xs, start, run.size))
            return _write(outputs, start, ys)

        outputs = after(tokens.xs, zeros_like(jax.eval_shape(fn, tokens.params, tokens.xs)))
        for run in runs:
            outputs = repeat(run.chunks, partial(run_chunk, run), outputs)
        return outputs

    def backward(
        self, tokens: Tokens, outputs: Any, saved: list[Any], cotangents: Any, *, wide: bool
    ) -> Any:
        if not (runs := _runs(tokens, wide, large_too=wide)):
            return pull_back(self.reference, (tokens,), cotangents)[0]

        def run_chunk(run: _Run, index: Array, carry: Any) -> Any:
            start, rows = run.locate(index, tokens.rows)
            live = (run.first + index * run.size <= rows) & (rows < tokens.total)
            inputs, d_rows = _read(([tokens.xs, *saved], cotangents), start, run.size)
            d_params, d_xs = carry
            for stage, xs in reversed(list(zip(self.stages, inputs, strict=True))):
                fn = partial(_on_live, stage, live)
                d_stage, d_rows = pull_back(fn, (tokens.params, xs), d_rows)
                d_params = add_trees(d_params, d_stage)
            return d_params, _write(d_xs, start, d_rows)

        params, xs, _ = floats(tokens)
        carry = zeros_like(params, accumulation_dtype), after(cotangents, zeros_like(xs))
        # Last to first, so that the rows two chunks share end up with the earlier one's gradient.
        for run in reversed(runs):
            carry = repeat(run.chunks, partial(run_chunk, run), carry, reverse=True)
        return floats(Tokens(cast_like(carry[0], params), carry[1], tokens.total))


def _on_live(fn: Stage, live: Array, params: Any, xs: Any) -> Any:
    clear = partial(tree_map, partial(select_rows, live))
    return clear(fn(params, clear(xs)))


class _Run(NamedTuple):
    """Some chunks of `size` rows, from row `first`."""

    first: Any
    chunks: Array
    size: int

    def locate(self, index: Array, rows: int) -> tuple[Array, Array]:
        """A chunk's first row and all its rows. The last chunk may overlap the one before it."""
        start = jnp.minimum(self.first + index * self.size, rows - self.size)
        return start, start + arange(self.size)


def _runs(tokens: Tokens, wide: bool, large_too: bool) -> list[_Run]:
    """Large chunks, which multiply fastest, then small ones for the rest. None for a small buffer.

    A backward pass holds more of each row, so on a CPU only middling chunks stay in cache.
    """
    rows = known(tokens.rows, 0)
    total = most_of_any_example(tokens.total)
    small, large = (8192, 32768) if wide else (128, 512)
    if rows <= (large if wide else small):
        return []
    if rows < 2 * large or not large_too:
        size = count_blocks(rows, count_blocks(rows, 2 * small))
        return [_Run(0, count_blocks(total, size), size)]
    bulk = (total + small - 1) // large
    return [
        _Run(0, bulk, large),
        _Run(bulk * large, count_blocks(total - bulk * large, small), small),
    ]


def _read(tree: Any, start: Array, size: int) -> Any:
    read = partial(lax.dynamic_slice_in_dim, allow_negative_indices=False)
    return tree_map(lambda leaf: read(leaf, start, size), tree)


def _write(buffers: Any, start: Array, values: Any) -> Any:
    write = partial(lax.dynamic_update_slice_in_dim, allow_negative_indices=False)
    return tree_map(lambda buffer, value: write(buffer, value, start, 0), buffers, values)
