"""Attention tile by tile, with an online softmax and a backward pass that recomputes scores."""

import dataclasses
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float

from jaxseq.attention.dense import dense_attention
from jaxseq.attention.schedule import Group, run_pass
from jaxseq.attention.tiles import Heads, Tile, against_keys, by_column, over_keys, over_queries
from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.backends import Implementation, run_kernel
from jaxseq.core.loops import after, vary_like
from jaxseq.core.numerics import accumulation_dtype, cast_like, zeros_like
from jaxseq.ragged import layouts
from jaxseq.ragged.segments import add_rows, arange, select_rows


def attend(heads: Heads, implementation: Implementation) -> Float[Array, "rows heads value_dim"]:
    """Returns each query's weighted mean of the values it sees, or zero if it sees none."""
    if 0 in (heads.batch, *heads.sizes, heads.query.shape[0], heads.key.shape[0]):
        return jnp.zeros(heads.output_shape, heads.value.dtype)
    return run_kernel(Attention(), heads, implementation)


class Attention:
    """A kernel from `Heads` to outputs."""

    def reference(self, heads: Heads) -> Array:
        @jax.checkpoint
        def one_sequence(index: Array) -> Array:
            return dense_attention(*heads, index[None], heads.sizes)[0]

        padded = lax.map(one_sequence, arange(heads.batch))
        return layouts.unpad(padded, heads.pattern.queries.lengths, heads.query.shape[0])

    def forward(self, heads: Heads, *, save: bool, wide: bool) -> tuple[Array, Array | None]:
        outputs = after(heads.query, jnp.zeros(heads.output_shape, heads.value.dtype))
        log_totals = jnp.zeros(heads.output_shape[:2], accumulation_dtype(outputs.dtype))
        outputs, log_totals = run_pass(_Forward(heads), heads, wide, (outputs, log_totals))
        return outputs, log_totals if save else None

    def backward(
        self, heads: Heads, outputs: Array, log_totals: Array, d_outputs: Array, *, wide: bool
    ) -> Heads:
        pattern = floats(heads.pattern)
        inputs = heads.query, heads.key, heads.value, pattern.bias
        work = _Backward(heads, outputs, log_totals, d_outputs, wide)
        zeros = after(d_outputs, zeros_like(inputs, accumulation_dtype))
        sums = vary_like((zeros_like(pattern.score_mod),) * 2, heads)
        *gradients, (d_score_mod, _) = run_pass(work, heads, wide, (*zeros, sums))
        *d_heads, d_bias = cast_like(tuple(gradients), inputs)
        return Heads._make(
            [*d_heads, dataclasses.replace(pattern, bias=d_bias, score_mod=d_score_mod)]
        )


class _Forward(NamedTuple):
    """Sums each query's weights and weighted values, relative to its highest score so far."""

    heads: Heads

    def begin(self, group: Group) -> tuple[Array, Any]:
        query = group.queries.read(self.heads.query)
        value = self.heads.value
        zeros = jnp.zeros((*query.shape[:3], value.shape[2]), accumulation_dtype(value.dtype))
        return query, (zeros[..., 0] + jnp.finfo(zeros.dtype).min, zeros[..., 0], zeros)

    def visit(self, tile: Tile, read: Array, sums: Any, buffers: Any) -> tuple[Any, Any]:
        old_peak, total, attended = sums
        scores = tile.logits(against_keys(read, tile.keys.read(self.heads.key)))
        peak = jnp.maximum(old_peak, scores.max(3))
        weights = jnp.exp(scores - peak[..., None])
        decay = jnp.exp(old_peak - peak)
        update = over_keys(tile.drop(weights), tile.keys.read(self.heads.value))
        return (peak, decay * total + weights.sum(3), decay[..., None] * attended + update), buffers

    def end(self, group: Group, sums: Any, buffers: Any) -> Any:
        peak, total, attended = sums
        attended = select_rows(total != 0, attended * (1 / total)[..., None])
        results = (
            attended.astype(self.heads.value.dtype),
            jnp.where(total != 0, peak + jnp.log(total), 0),
        )
        return tuple(map(group.write, buffers, results))


class _Backward(NamedTuple):
    """Sums each query's gradient, and adds those of keys, values and bias to their buffers."""

    heads: Heads
    outputs: Array
    log_totals: Array
    d_outputs: Array
    wide: bool

    def begin(self, group: Group) -> tuple[Any, Array]:
        rows = self.heads.query, self.outputs, self.d_outputs, self.log_totals
        query, output, d_output, log_total = map(group.queries.read, rows)
        # Slots past the last query then have no weights.
        log_total = jnp.where(group.queries.live[:, None, :], log_total, jnp.inf)
        expected = (output.astype(log_total.dtype) * d_output).sum(3, keepdims=True)
        columns = [by_column(x, self.heads.key.shape[1]) for x in (query, d_output)]
        # A CPU multiplies twice as fast when its left operand is not transposed.
        columns = columns if self.wide else lax.optimization_barrier(columns)
        return (query, d_output, log_total, expected, columns), jnp.zeros(
            query.shape, log_total.dtype
        )

    def visit(self, tile: Tile, read: Any, sums: Array, buffers: Any) -> tuple[Array, Any]:
        query, d_output, log_total, expected, columns = read
        d_query, d_key, d_value, d_bias, d_score_mod = buffers
        key = tile.keys.read(self.heads.key)
        value = tile.keys.read(self.heads.value)
        scores = against_keys(query, key)
        logits = tile.logits(scores)
        weights = jnp.exp(logits - log_total[..., None])
        d_scores = weights * (tile.drop(against_keys(d_output, value)) - expected)
        d_value = add_rows(d_value, tile.keys.targets, over_queries(columns[1], tile.drop(weights)))
        if d_bias is not None:
            index = tuple(jnp.broadcast_to(at, d_scores.shape) for at in tile.locate(d_bias))
            update = jnp.where(tile.visible(), d_scores, 0)
            d_bias = d_bias.at[index].add(update, mode="drop", wrap_negative_indices=False)
        if (score_mod := tile.pattern.score_mod) is not None:
            seen = tile.seen(logits)
            modify = partial(tile.modify, seen=seen)
            term, d_scores = pull_back(modify, (score_mod, scores), jnp.where(seen, d_scores, 0))
            d_score_mod = _add_accurately(*d_score_mod, term)
        d_key = add_rows(d_key, tile.keys.targets, over_queries(columns[0], d_scores))
        return sums + over_keys(d_scores, key), (d_query, d_key, d_value, d_bias, d_score_mod)

    def end(self, group: Group, sums: Array, buffers: Any) -> Any:
        return group.write(buffers[0], select_rows(group.key_counts > 0, sums)), *buffers[1:]


def _add_accurately(total: Any, excess: Any, term: Any) -> tuple[Any, Any]:
    """Kahan's summation. Large tables go without it, so that XLA can scatter into them in place."""
    small = jax.tree.map(lambda x: x.size <= 2**15, total)
    term = jax.tree.map(lambda s, x, e: x - e if s else x, small, term, excess)
    new = jax.tree.map(jnp.add, total, term)
    excess = jax.tree.map(
        lambda s, e, n, t, x: n - t - x if s else e, small, excess, new, total, term
    )
    return new, excess
