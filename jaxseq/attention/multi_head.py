"""Multi-head attention: self, cross, and cached."""

import dataclasses
from functools import partial
from typing import Any, Unpack

from jax.typing import DTypeLike
from jaxtyping import Array, Float

from jaxseq.attention.cache import KVCache, check_cache, check_room
from jaxseq.attention.dot_product import Opened, weights_of
from jaxseq.attention.kernel import attend
from jaxseq.attention.masks import Masking, MaskOptions, Window, as_forms, as_masking
from jaxseq.attention.projections import AttentionParams
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import cast, compute_dtype
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.segments import Segments, select_rows
from jaxseq.ragged.tokenwise import map_tokens

_TOKENS = "features", "key_features", "value_features"


def apply_attention(
    params: AttentionParams,
    query: Sequences,
    key: Sequences | None = None,
    value: Sequences | None = None,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
    **masking: Unpack[MaskOptions],
) -> Sequences:
    """Runs multi-head attention from `init_attention`.

    Args:
        params: The weights.
        query: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        key: Likewise, with tokens `[key_features]`. It defaults to `query`, with its lengths.
        value: In the form of `key`, with tokens `[value_features]`. It defaults to `key`.
        lengths: For a padded `query`, `[batch]`.
        key_lengths: For a padded `key` and `value`, `[batch]`.
        batch_first: Whether padded arrays have their batch axis before their time axis.
        dropout_rate: Applies to the attention weights.
        dropout_key: Needed if `dropout_rate` is not zero.
        dtype: The dtype of products and outputs. Softmax is never narrower than float32.
        implementation: How to run it; see `Implementation`.
        **masking: See `MaskOptions`.

    Returns:
        Tokens `[features]` in the form of `query`.

    Example:
        >>> params = jaxseq.init_attention(jax.random.key(0), 8, 2)
        >>> jaxseq.apply_attention(params, jnp.ones((3, 5, 8)), lengths=[5, 0, 2]).shape
        (3, 5, 8)
    """
    check_type("apply_attention", "params", params, AttentionParams)
    axes = params.axes("MultiHeadAttention")
    forms = as_forms(axes, (query, key, value), lengths, key_lengths, _TOKENS, batch_first)
    seen = as_masking(axes, forms[0], forms[1] or forms[0], **masking)
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    dtype = compute_dtype(dtype, params, [form.dtype for form in forms if form])
    return _apply(params, forms, seen, noise, None, dtype, implementation)[1]


def attention_weights(
    params: AttentionParams,
    query: Sequences,
    key: Sequences | None = None,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    batch_first: bool = True,
    **masking: Unpack[MaskOptions],
) -> Float[Array, "batch heads time key_time"]:
    """Returns the weights of `apply_attention` before dropout, `[batch, heads, time, key_time]`.

    The inputs are padded arrays or packed sequences, whose shapes give those of the result.
    """
    check_type("attention_weights", "params", params, AttentionParams)
    axes = params.axes("attention_weights")
    tokens = (*_TOKENS[:2], None)
    forms = as_forms(axes, (query, key, None), lengths, key_lengths, tokens, batch_first)
    return _weights(params, forms, as_masking(axes, forms[0], forms[1] or forms[0], **masking))


def step_attention(
    params: AttentionParams,
    cache: KVCache,
    x: Sequences,
    lengths: Lengths | None = None,
    *,
    window: Window = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[KVCache, Sequences]:
    """Continues causal self-attention by any number of tokens of each sequence.

    `x` is a `Ragged`, a `PackedSequence`, or `[batch, time, features]` with perhaps `lengths`.
    Returns the extended cache and outputs in the form of `x`.
    """
    check_type("step_attention", "params", params, AttentionParams)
    axes = params.axes("step_attention")
    form = as_form(axes, ("x", "lengths"), x, lengths, token="features", batch_first=batch_first)
    for width in _TOKENS[1:]:  # `x` is the keys and the values too.
        axes.bind(width, axes["features"], "x")
    check_cache(axes, "cache", cache)
    check_room(axes.caller, cache, form.lengths)
    seen = as_masking(axes, form, None, is_causal=True, window=window)
    dtype = compute_dtype(dtype, params, form.dtype)
    return _apply(params, (form, None, None), seen, Noise(), cache, dtype, implementation)


def positions_of(segments: Segments, cache: KVCache | None) -> Array:
    """Each row's position in its sequence, counting the tokens already in `cache`."""
    return segments.positions + (0 if cache is None else segments.spread(cache.lengths))


def attend_with_cache(
    projected: tuple[Array, Array, Array],
    segments: tuple[Segments, Segments],
    masking: Masking,
    noise: Noise,
    cache: KVCache | None,
    implementation: Implementation,
) -> tuple[KVCache | None, Array]:
    """Attends to the given keys and, if there is a cache, to those before them."""
    (query, key, value), (queries, keys) = projected, segments
    if cache is None:
        return None, attend(
            Heads(*projected, masking.pattern(queries, keys, noise)), implementation
        )
    extended = cache.append(key, value, keys)
    pattern = masking.pattern(queries, extended.spans, noise, cache.lengths)
    pattern = dataclasses.replace(pattern, bounds=(masking.bounds[0], cache.max_length))
    heads = Heads(query.astype(cache.keys.dtype), *extended.flat(), pattern)
    return extended, attend(heads, implementation)


def project_keys(params: AttentionParams, rows: tuple[Array, ...]) -> tuple[Array, Array]:
    """Projects `(positions, key, value)`, or `(positions, x)` where `x` is both."""
    return params.keys(rows[1], rows[0]), params.values(rows[-1])


def _project_queries(params: AttentionParams, rows: tuple[Array, Array]) -> Array:
    return params.queries(rows[1], rows[0])


def _merge(params: AttentionParams, attended: Array) -> Array:
    return params.merge(attended).astype(params.output.kernel.dtype)


@compiled("dtype", "implementation")
def _apply(
    params: AttentionParams,
    forms: tuple[Form, Form | None, Form | None],
    masking: Masking,
    noise: Noise,
    cache: KVCache | None,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[Any, Sequences]:
    (query, key, value), queries, keys, valid = Opened.of(forms)
    params = cast(params, dtype)
    run = partial(map_tokens, implementation=implementation)
    sources = (key,) if value is key else (key, value)
    projected = (
        run(_project_queries, params, (positions_of(queries, cache), query), queries.total),
        *run(project_keys, params, (positions_of(keys, cache), *sources), keys.total),
    )
    cache, y = attend_with_cache(projected, (queries, keys), masking, noise, cache, implementation)
    valid = valid if cache is None else cache.valid
    return cache, forms[0].close(run(_merge, params, y, queries.total), queries, valid)


@compiled()
def _weights(params: AttentionParams, forms: Any, masking: Masking) -> Array:
    (query, key, _), queries, keys, valid = Opened.of(forms)
    params = cast(params, compute_dtype(None, params, query, key))
    query = params.queries(select_rows(queries.live, query), queries.positions)
    key = params.keys(select_rows(keys.live, key), keys.positions)
    return weights_of(Heads(query, key, key, masking.pattern(queries, keys, Noise())), valid)
