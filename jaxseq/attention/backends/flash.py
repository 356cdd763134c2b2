"""FlashAttention on flat rows: an online softmax, and a backward pass that recomputes scores.

A hidden key has a weight of zero, but zero times NaN is NaN. So wherever a tile may hold a key that
some of its queries do not see, only finite numbers enter the products that sum over keys.
"""

import abc
import dataclasses
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxseq.attention.backends.schedule import Group, Plan, run_pass
from jaxseq.attention.score_mod import TracedScoreMod
from jaxseq.attention.tiles import (
    Heads,
    Tile,
    against_keys,
    by_column,
    finite_part,
    nan_unless_finite,
    over_keys,
    over_queries,
)
from jaxseq.core.autodiff import floats, pull_back
from jaxseq.core.backends import Kernel
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import accumulation_dtype, cast_like, zeros_like
from jaxseq.ragged.segments import add_rows, select_rows


class FlashAttention(Kernel[Heads, Array]):
    """The tiled kernel. A back end chooses the sizes that it works in.

    For each query and head it saves the highest logit and the log of the sum of the weights
    relative to that. They are kept apart, because a large logit would round the sum away.
    """

    @abc.abstractmethod
    def plan(self, heads: Heads) -> Plan:
        """The sizes of tiles and groups."""

    def transposed(self, operand: Array) -> Array:
        """Prepares a transposed left operand of the backward pass's products."""
        return operand

    def postpone[T](self, earlier: Array, buffers: T) -> T:
        """May keep XLA from making `buffers` before `earlier` exists, to save memory."""
        return buffers

    def forward(self, heads: Heads, save: bool) -> tuple[Array, Array | None]:
        outputs = self.postpone(heads.query, jnp.zeros(heads.output_shape, heads.value.dtype))
        saved = jnp.zeros((*outputs.shape[:2], 2), accumulation_dtype(outputs.dtype))
        return run_pass(
            _Forward(heads), heads, self.plan(heads), (outputs, saved if save else None)
        )

    def backward(self, heads: Heads, outputs: Array, saved: Array, d_outputs: Array) -> Heads:
        pattern = floats(heads.pattern)
        inputs = heads.query, heads.key, heads.value, pattern.bias
        d_inputs = self.postpone(d_outputs, zeros_like(inputs, accumulation_dtype))
        zeros = vary_like(zeros_like(pattern.score_mod), heads)
        start = _Gradients(*d_inputs, _KahanSum(zeros, zeros))
        mean = (outputs.astype(saved.dtype) * d_outputs).sum(2, keepdims=True)
        work = _Backward(heads, jnp.concatenate([saved, mean], axis=2), d_outputs, self.transposed)
        sums = run_pass(work, heads, self.plan(heads), start)
        d_query, d_key, d_value, d_bias = cast_like(sums[:4], inputs)
        d_pattern = dataclasses.replace(pattern, bias=d_bias, score_mod=sums.score_mod.total)
        return Heads(d_query, d_key, d_value, d_pattern)


class _Softmax(NamedTuple):
    """A query's highest logit so far, and its sums of weights and values relative to that."""

    peak: Float[Array, "tiles heads queries"]
    total: Float[Array, "tiles heads queries"]
    attended: Float[Array, "tiles heads queries value_dim"]


_Results = tuple[Array, Array | None]


class _Forward(NamedTuple):
    heads: Heads

    def summed(self) -> tuple[list[Array], list[Array]]:
        return [], [self.heads.value]

    def begin(self, group: Group) -> tuple[Array, _Softmax]:
        query, value = group.queries.read(self.heads.query), self.heads.value
        zeros = jnp.zeros((*query.shape[:3], value.shape[2]), accumulation_dtype(value.dtype))
        return query, _Softmax(zeros[..., 0] + jnp.finfo(zeros.dtype).min, zeros[..., 0], zeros)

    def visit(
        self, tile: Tile, query: Array, sums: _Softmax, results: _Results
    ) -> tuple[_Softmax, _Results]:
        key, value = tile.keys.read(self.heads.key), tile.keys.read(self.heads.value)
        if tile.hides_keys:
            # A query that does see a bad value learns of it through the key.
            key, value = nan_unless_finite(key, value), finite_part(value)
        logits = tile.logits(against_keys(query, key))
        peak = jnp.maximum(sums.peak, logits.max(3))
        weights = jnp.exp(logits - peak[..., None])
        decay = jnp.exp(sums.peak - peak)
        attended = decay[..., None] * sums.attended + over_keys(tile.drop(weights), value)
        return _Softmax(peak, decay * sums.total + weights.sum(3), attended), results

    def end(self, group: Group, sums: _Softmax, results: _Results) -> _Results:
        (outputs, saved), sees_keys = results, sums.total != 0
        attended = select_rows(sees_keys, sums.attended * (1 / sums.total)[..., None])
        if saved is not None:
            log_total = jnp.where(sees_keys, jnp.log(sums.total), 0)
            saved = group.write(saved, jnp.stack([sums.peak, log_total], axis=3))
        return group.write(outputs, attended.astype(outputs.dtype)), saved


class _KahanSum(NamedTuple):
    """A sum over many tiles, and the rounding error to take off the next term."""

    total: TracedScoreMod | None
    error: TracedScoreMod | None

    def add(self, terms: TracedScoreMod) -> _KahanSum:
        def add(total: Array, error: Array, term: Array) -> tuple[Array, Array]:
            if total.size > 2**15:  # XLA scatters into it in place, and each entry has few terms.
                return total + term, error
            new = total + (term - error)
            return new, (new - total) - (term - error)

        pairs = list(map(add, *map(jax.tree.leaves, (self.total, self.error, terms)), strict=True))
        tree = jax.tree.structure(terms)
        return _KahanSum(*(jax.tree.unflatten(tree, [x[i] for x in pairs]) for i in range(2)))


class _Gradients(NamedTuple):
    query: Array
    key: Array
    value: Array
    bias: Array | None
    score_mod: _KahanSum


class _Queries(NamedTuple):
    """What the backward pass reads once for a group."""

    query: Array
    d_output: Array
    peak: Array
    log_total: Array
    mean_d_weight: Array
    """The weighted mean of the weights' gradients, which the softmax subtracts from each."""
    query_columns: Array
    d_output_columns: Array


class _Backward(NamedTuple):
    heads: Heads
    totals: Float[Array, "rows heads 3"]
    """The `peak`, `log_total` and `mean_d_weight` of each query."""
    d_outputs: Array
    transposed: Callable[[Array], Array]

    def summed(self) -> tuple[list[Array], list[Array]]:
        return [self.heads.query, self.d_outputs], [self.heads.key, self.heads.value]

    def begin(self, group: Group) -> tuple[_Queries, Array]:
        rows = self.heads.query, self.d_outputs, self.totals
        query, d_output, totals = map(group.queries.read, rows)
        peak, log_total, mean = jnp.split(totals, 3, axis=3)
        # An infinite total leaves the slots past the last query with no weights.
        log_total = jnp.where(group.queries.live[:, None, :, None], log_total, jnp.inf)
        # A bad query that sees any key has NaN weights already.
        columns = (by_column(x, self.heads.key.shape[1]) for x in (finite_part(query), d_output))
        read = query, d_output, peak, log_total, mean, *map(self.transposed, columns)
        return _Queries(*read), jnp.zeros(query.shape, totals.dtype)

    def visit(
        self, tile: Tile, read: _Queries, d_query: Array, sums: _Gradients
    ) -> tuple[Array, _Gradients]:
        key, value = tile.keys.read(self.heads.key), tile.keys.read(self.heads.value)
        if tile.hides_keys:
            key = finite_part(key)  # A query that sees a bad key has a NaN total already.
        scores = against_keys(read.query, key)
        logits = tile.logits(scores)
        weights = jnp.exp(logits - read.peak - read.log_total)
        d_weights = tile.drop(against_keys(read.d_output, value))
        d_scores = weights * (d_weights - read.mean_d_weight)
        if tile.hides_keys:
            d_scores = jnp.where(weights == 0, 0, d_scores)
        if sums.bias is not None:
            sums = sums._replace(bias=tile.add_to(sums.bias, d_scores))
        if (score_mod := tile.pattern.score_mod) is not None:
            modify = partial(tile.modify, seen=tile.seen(logits))
            d_score_mod, d_scores = pull_back(modify, (score_mod, scores), d_scores)
            sums = sums._replace(score_mod=sums.score_mod.add(d_score_mod))
        d_key = over_queries(read.query_columns, d_scores)
        d_value = over_queries(read.d_output_columns, tile.drop(weights))
        return d_query + over_keys(d_scores, key), sums._replace(
            key=add_rows(sums.key, tile.keys.targets, d_key),
            value=add_rows(sums.value, tile.keys.targets, d_value),
        )

    def end(self, group: Group, d_query: Array, sums: _Gradients) -> _Gradients:
        return sums._replace(query=group.write(sums.query, d_query))
