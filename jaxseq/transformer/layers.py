"""The arithmetic of Transformer layers, on flat rows and over parts of any kind.

All the token-wise work from one attention to the next is a single `map_rows`, also across layers.
A chunk of rows then goes through projection, residual, norm and MLP while it is in cache.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array

from jaxseq.attention.cache import KVCache, MemoryCache
from jaxseq.attention.masks import Masking
from jaxseq.attention.multi_head import attend_with_cache, positions_of, without_unseen
from jaxseq.attention.projections import AttentionParams
from jaxseq.attention.tiles import Spans
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import check_type, is_traced
from jaxseq.core.dropout import Noise
from jaxseq.core.parts import Swapped, TokenWise
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.ragged.mapping import map_rows
from jaxseq.ragged.segments import Segments
from jaxseq.transformer.mlp import MLPParams
from jaxseq.transformer.params import LayerParams, StackParams


class LayerCache(NamedTuple):
    """What one layer keeps while decoding."""

    own: KVCache
    memory: MemoryCache | None


class Context(NamedTuple):
    """What all the layers of a stack share in one call."""

    caller: str
    segments: Segments
    dtype: jnp.dtype
    implementation: Implementation
    masking: Masking
    memory_masking: Masking | None = None
    memory: tuple[Array, Segments] | None = None
    full: bool = False
    """Whether every row of `segments` is known to hold a token, as in a step of decoding."""

    def map[T](self, fn: Callable[..., T], rows: Sequence[Array], segments: Segments) -> T:
        capacity = rows[0].shape[0]
        full = self.full and segments is self.segments and not is_traced(capacity)
        total = capacity if full else segments.total
        return map_rows(fn, rows, total, caller=self.caller, implementation=self.implementation)


class _Stream(NamedTuple):
    """The residual stream, as `finish(*rows)`. That token-wise work has not been done yet."""

    rows: tuple[Array, ...]
    finish: Callable[..., Array] | None = None

    def at(self, *rows: Array) -> Array:
        return rows[0] if self.finish is None else self.finish(*rows)

    def then(self, fn: Callable[[Array], Array]) -> _Stream:
        return _Stream(self.rows, lambda *rows: fn(self.at(*rows)))

    def run(self, context: Context) -> Array:
        stored = self.then(lambda x: x.astype(context.dtype))
        return context.map(stored.at, self.rows, context.segments)


def run_stack(
    stack: StackParams, x: Array, context: Context, caches: Sequence[LayerCache] | None = None
) -> tuple[tuple[LayerCache, ...], Array]:
    """Runs every layer: on whole sequences, or on the tokens that follow those in its cache."""
    stream, extended = _Stream((x.astype(context.dtype),)), []
    for depth, layer in enumerate(stack.layers):
        if isinstance(layer, Swapped):
            y = _call_on_sequences(layer, stream.run(context), context, context.memory is not None)
            stream = _Stream((y,))
            continue
        # An encoder's dropout and its decoder's may share a seed, so they get different sites.
        site = 2 * depth + (layer.cross_attention is not None)
        own, memory = (None, None) if caches is None else caches[depth]
        own, stream = _Layer(layer, context, site).run(stream, own, memory)
        extended += [] if own is None else [LayerCache(own, memory)]
    return tuple(extended), (stream if stack.norm is None else stream.then(stack.norm)).run(context)


def project_memory(attention: AttentionParams, context: Context) -> MemoryCache:
    """The keys and values of a decoder layer's cross-attention."""
    assert context.memory is not None and context.memory_masking is not None
    memory, segments = context.memory

    def project(memory: Array, positions: Array) -> tuple[Array, Array]:
        return attention.keys_and_values(memory, memory, positions, context.dtype)

    rows = without_unseen(memory, segments, context.memory_masking), segments.positions
    keys, values = context.map(project, rows, segments)
    return MemoryCache(keys, values, Spans(segments.starts, segments.lengths), segments.valid)


@dataclasses.dataclass(frozen=True)
class _Layer:
    """One layer during one call."""

    parts: LayerParams
    context: Context
    site: int

    def run(
        self, stream: _Stream, cache: KVCache | None, memory: MemoryCache | None
    ) -> tuple[KVCache | None, _Stream]:
        parts = self.parts
        cache, stream = self._attend(stream, parts.attention, parts.attention_norm, cache)
        if parts.cross_attention is not None and parts.cross_attention_norm is not None:
            attention, norm = parts.cross_attention, parts.cross_attention_norm
            if memory is None and isinstance(attention, AttentionParams):
                memory = project_memory(attention, self.context)
            _, stream = self._attend(stream, attention, norm, None, memory, crosses=True)
        return cache, stream.then(self._mlp)

    def _mlp(self, x: Array) -> Array:
        mlp, norm = self.parts.mlp, self.parts.mlp_norm
        if isinstance(mlp, MLPParams):
            mlp = dataclasses.replace(mlp, dropout=self._noise(mlp.dropout, "hidden"))
        return self._add(norm, x, mlp(self._enter(norm, x)), "mlp")

    def _attend(
        self,
        stream: _Stream,
        attention: AttentionParams | Swapped,
        norm: TokenWise,
        cache: KVCache | None,
        memory: MemoryCache | None = None,
        crosses: bool = False,
    ) -> tuple[KVCache | None, _Stream]:
        context, name = self.context, "cross" if crosses else "self"
        segments, dtype = context.segments, context.dtype

        def project(positions: Array, *rows: Array) -> tuple[Array | None, tuple[Array, ...]]:
            x = stream.at(*rows)
            kept, entered = stream.finish and x.astype(dtype), self._enter(norm, x)
            if isinstance(attention, Swapped):
                return kept, (entered,)
            query = attention.queries(entered, positions, dtype)
            keys = () if crosses else attention.keys_and_values(entered, entered, positions, dtype)
            return kept, (query, *keys)

        kept, projected = context.map(
            project, [positions_of(segments, cache), *stream.rows], segments
        )
        if isinstance(attention, Swapped):
            attended = _call_on_sequences(attention, projected[0], context, crosses)
        else:
            keys = segments if memory is None else memory.spans
            query, key, value = projected + (() if memory is None else (memory.keys, memory.values))
            masking = context.memory_masking if crosses else context.masking
            assert masking is not None
            noise = self._noise(attention.dropout, f"{name} weights")
            cache, attended = attend_with_cache(
                (query, key, value), segments, keys, masking, noise, cache, context.implementation
            )

        def finish(x: Array, attended: Array) -> Array:
            update = attended if isinstance(attention, Swapped) else attention.merge(attended)
            return self._add(norm, x, update, name)

        return cache, _Stream((stream.rows[0] if kept is None else kept, attended), finish)

    def _enter(self, norm: TokenWise, x: Array) -> Array:
        return (norm(x) if self.parts.norm_first else x).astype(self.context.dtype)

    def _add(self, norm: TokenWise, x: Array, update: Array, site: str) -> Array:
        x = x + self._noise(self.parts.dropout, site).drop_rows(update)
        return x if self.parts.norm_first else norm(x)

    def _noise(self, noise: Noise, site: str) -> Noise:
        return noise.at(self.site * len(_DROPOUT_SITES) + _DROPOUT_SITES.index(site))


_DROPOUT_SITES = "self weights", "self", "cross weights", "cross", "hidden", "mlp"


def _call_on_sequences(part: Swapped, x: Array, context: Context, crosses: bool) -> Array:
    """Runs a user's own layer or attention, which takes and returns a `Ragged`."""
    inputs = [(x, context.segments), *([context.memory] if crosses and context.memory else [])]
    bounds = (context.memory_masking or context.masking).bounds
    y = part.run(*(unchecked(x, at.lengths, n) for (x, at), n in zip(inputs, bounds, strict=False)))
    check_type(context.caller, f"the result of {part.name}", y, Ragged)
    part.check_result(y.values, x.shape[0])
    return y.values
