"""The arithmetic of Transformer layers, on flat rows.

All the token-wise work between one attention and the next is a single `map_tokens`, so a chunk of
rows goes through projection, residual, norm and MLP while it is in cache.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
from jax import lax
from jaxtyping import Array

from jaxseq.attention.cache import KVCache, MemoryCache
from jaxseq.attention.kernel import attend
from jaxseq.attention.masks import Masking
from jaxseq.attention.multi_head import attend_with_cache, positions_of, project_keys
from jaxseq.attention.tiles import Heads, Spans
from jaxseq.core.backends import Implementation, exporter
from jaxseq.core.dropout import Noise
from jaxseq.core.loops import vary_like
from jaxseq.core.numerics import stack_trees
from jaxseq.ragged.segments import Segments, arange
from jaxseq.ragged.tokenwise import Stage, map_tokens
from jaxseq.transformer.params import LayerParams, Norm, StackParams

_UNROLLED_LAYERS = 2
"""Deeper stacks are scanned, which keeps compile time flat at the price of copying the weights."""


class LayerCache(NamedTuple):
    """What one layer keeps while decoding."""

    own: KVCache
    memory: MemoryCache | None


class Context(NamedTuple):
    """What all the layers of a stack share."""

    segments: Segments
    masking: Masking
    memory_masking: Masking | None
    implementation: Implementation


def run_stack(
    params: StackParams,
    x: Array,
    memory: tuple[Array, Segments] | None,
    context: Context,
    noise: Noise,
) -> Array:
    """Runs every layer on whole sequences."""

    def run(x: Array, numbered: tuple[Any, LayerParams]) -> tuple[Array, None]:
        depth, layer = numbered
        seen = None if memory is None else remember(layer, *memory, context.implementation)
        return _run_layer(layer, x, None, seen, context, noise.at(depth))[1], None

    layers = params.layers
    x = x.astype(layers[0].expand.kernel.dtype)
    if len(layers) > _UNROLLED_LAYERS and _alike(layers) and exporter.value is None:
        x = vary_like(x, (params, memory, context[:3], noise))
        x, _ = lax.scan(run, x, (arange(len(layers)), stack_trees(layers)))
    else:
        for numbered in enumerate(layers):
            x, _ = run(x, numbered)
    return _finish(params.norm, x, context)


def step_stack(
    params: StackParams, caches: tuple[LayerCache, ...], x: Array, context: Context
) -> tuple[tuple[LayerCache, ...], Array]:
    """Runs every layer on the tokens that follow those in its cache."""
    x = x.astype(params.layers[0].expand.kernel.dtype)
    extended = []
    for layer, (own, memory) in zip(params.layers, caches, strict=True):
        own, x = _run_layer(layer, x, own, memory, context, Noise())
        extended.append(LayerCache(own, memory))
    return tuple(extended), _finish(params.norm, x, context)


def remember(
    layer: LayerParams, memory: Array, segments: Segments, implementation: Implementation
) -> MemoryCache:
    """Projects the memory for a decoder layer's cross-attention."""
    rows = segments.positions, memory
    keys, values = map_tokens(
        project_keys, layer.cross_attention, rows, segments.total, implementation
    )
    return MemoryCache(keys, values, Spans(segments.starts, segments.lengths), segments.valid)


def _run_layer(
    layer: LayerParams,
    x: Array,
    cache: KVCache | None,
    memory: MemoryCache | None,
    context: Context,
    noise: Noise,
) -> tuple[Any, Array]:
    segments, masking, memory_masking, implementation = context
    rows = arange(x.shape[0])
    positions = positions_of(segments, cache)

    def each_token(fn: Callable[..., Any], *inputs: Array, then: Stage | None = None) -> Any:
        def on_chunk(params: Any, chunk: Any) -> Any:
            return fn(_Chunk(*params, *chunk[:2]), *chunk[2:])

        chunks = rows, positions, *inputs
        return map_tokens(on_chunk, (layer, noise), chunks, segments.total, implementation, then)

    projected = each_token(_Chunk.project, x)
    cache, attended = attend_with_cache(
        projected, (segments, segments), masking, noise.at(0), cache, implementation
    )
    if memory is None or memory_masking is None:
        return cache, each_token(_Chunk.finish_encoding, x, attended, then=_leave_layer)
    x, query = each_token(_Chunk.ask_memory, x, attended)
    pattern = memory_masking.pattern(segments, memory.spans, noise.at(1))
    heads = Heads(query.astype(memory.keys.dtype), memory.keys, memory.values, pattern)
    attended = attend(heads, implementation)
    return cache, each_token(_Chunk.finish_decoding, x, attended, then=_leave_layer)


class _Chunk(NamedTuple):
    """A layer's token-wise steps, on some of the rows."""

    layer: Any
    noise: Noise
    rows: Array
    positions: Array

    def project(self, x: Array) -> tuple[Array, Array, Array]:
        attention = self.layer.attention
        x = _enter(self.layer, self.layer.attention_norm, x)
        at = self.positions
        return attention.queries(x, at), attention.keys(x, at), attention.values(x)

    def finish_encoding(self, x: Array, attended: Array) -> Array:
        return self._mlp(self._add_attention(x, attended))

    def ask_memory(self, x: Array, attended: Array) -> tuple[Array, Array]:
        y = self._add_attention(x, attended)
        asking = _enter(self.layer, self.layer.cross_attention_norm, y)
        return y.astype(x.dtype), self.layer.cross_attention.queries(asking, self.positions)

    def finish_decoding(self, x: Array, attended: Array) -> Array:
        update = self._drop(3, self.layer.cross_attention.merge(attended))
        return self._mlp(_leave(self.layer, self.layer.cross_attention_norm, x + update))

    def _add_attention(self, x: Array, attended: Array) -> Array:
        update = self._drop(2, self.layer.attention.merge(attended))
        return _leave(self.layer, self.layer.attention_norm, x + update)

    def _mlp(self, x: Array) -> Array:
        layer = self.layer
        hidden = self._drop(4, layer.activate(layer.expand.apply(_enter(layer, layer.mlp_norm, x))))
        return x + self._drop(5, layer.contract.apply(hidden))

    def _drop(self, site: int, x: Array) -> Array:
        return self.noise.at(site).drop_rows(x, self.rows)


def _enter(layer: LayerParams, norm: Norm, x: Array) -> Array:
    return norm.apply(x) if layer.norm_first else x


def _leave(layer: LayerParams, norm: Norm, x: Array) -> Array:
    return x if layer.norm_first else norm.apply(x)


def _leave_layer(params: tuple[LayerParams, Noise], x: Array) -> Array:
    """The last norm, a stage of its own so that its gradient need not run the whole MLP again."""
    layer, _ = params
    return _leave(layer, layer.mlp_norm, x).astype(layer.expand.kernel.dtype)


def _finish(norm: Norm | None, x: Array, context: Context) -> Array:
    if norm is None:
        return x
    return map_tokens(_normalized, norm, x, context.segments.total, context.implementation)


def _normalized(norm: Norm, x: Array) -> Array:
    return norm.apply(x).astype(x.dtype)


def _alike(layers: tuple[LayerParams, ...]) -> bool:
    shapes = [jax.tree.flatten(jax.tree.map(lambda leaf: leaf.shape, layer)) for layer in layers]
    return all(shape == shapes[0] for shape in shapes)
