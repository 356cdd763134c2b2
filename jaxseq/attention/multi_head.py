"""Multi-head attention: self, cross, and cached."""

import dataclasses
from functools import partial

import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float, PyTree

from jaxseq.attention.cache import KVCache, check_cache, check_room
from jaxseq.attention.dot_product import Opened, weights_of
from jaxseq.attention.kernel import attend
from jaxseq.attention.masks import Masking, ScoreMod, Window, as_forms, as_masking
from jaxseq.attention.projections import AttentionParams
from jaxseq.attention.tiles import Heads, Spans
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Lengths, check_type
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.options import options_for
from jaxseq.core.parts import compiled_unless_swapped, parts_dtype, prepare
from jaxseq.ragged.forms import Form, Sequences, as_form
from jaxseq.ragged.mapping import map_rows
from jaxseq.ragged.segments import Segments, select_rows

_TOKENS = "features", "key_features", "value_features"


def apply_attention[SameForm: Sequences](
    params: AttentionParams,
    query: SameForm,
    key: Sequences | None = None,
    value: Sequences | None = None,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Runs multi-head attention from `init_attention`.

    Args:
        params: The weights.
        query: A `Ragged`, a `PackedSequence`, or a padded array `[batch, time, features]`.
        key: Likewise, with tokens `[key_features]`. It defaults to `query`, with its lengths.
        value: In the form of `key`, with tokens `[value_features]`. It defaults to `key`.
        lengths: For a padded `query`, `[batch]`.
        key_lengths: For a padded `key` and `value`, `[batch]`.
        is_causal: Whether the query at position `i` sees only the keys up to position `i`.
        window: How many positions it sees before and after its own: a number for both, or a pair.
        mask: For padded input, boolean `[batch, heads, queries, keys]`, True to keep. Any axis may
            have size 1, and is then shared.
        bias: For padded input, floats to add to the scores, shaped like a mask.
        score_mod: `(score, head, query_position, key_position) -> score`, element-wise.
        batch_first: Whether padded arrays have their batch axis before their time axis.
        dropout_rate: Applies to the attention weights.
        dropout_key: Needed if `dropout_rate` is not zero.
        dtype: The dtype of products and outputs. Softmax is never narrower than float32.
        implementation: How to run it; see `Implementation`.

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
    seen = as_masking(axes, forms[0], forms[1] or forms[0], **options_for(as_masking, locals()))
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    dtype = parts_dtype(dtype, params, *(form.dtype for form in forms if form))
    return _apply(params, forms, seen, noise, None, dtype, implementation)[1]


def attention_weights(
    params: AttentionParams,
    query: Sequences,
    key: Sequences | None = None,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    batch_first: bool = True,
) -> Float[Array, "batch heads time key_time"]:
    """Returns the weights of `apply_attention` before dropout, `[batch, heads, time, key_time]`.

    The inputs' shapes give those of the result, so a `Ragged` needs a `max_length`.
    """
    check_type("attention_weights", "params", params, AttentionParams)
    axes = params.axes("attention_weights")
    tokens = (*_TOKENS[:2], None)
    forms = as_forms(axes, (query, key, None), lengths, key_lengths, tokens, batch_first)
    return _weights(
        params,
        forms,
        as_masking(axes, forms[0], forms[1] or forms[0], **options_for(as_masking, locals())),
    )


def step_attention[SameForm: Sequences](
    params: AttentionParams,
    cache: KVCache,
    x: SameForm,
    lengths: Lengths | None = None,
    *,
    window: Window = None,
    score_mod: ScoreMod | None = None,
    batch_first: bool = True,
    dtype: DTypeLike | None = None,
    implementation: Implementation = "auto",
) -> tuple[KVCache, SameForm]:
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
    seen = as_masking(axes, form, None, is_causal=True, window=window, score_mod=score_mod)
    dtype = parts_dtype(dtype, params, form.dtype)
    extended, y = _apply(params, (form, None, None), seen, Noise(), cache, dtype, implementation)
    assert extended is not None
    return extended, y


def positions_of(segments: Segments, cache: KVCache | None) -> Array:
    """Each row's position in its sequence, counting the tokens already in `cache`."""
    return segments.positions + (0 if cache is None else segments.spread(cache.lengths))


@compiled("implementation")
def attend_with_cache(
    projected: tuple[Array, Array, Array],
    queries: Segments,
    keys: Segments | Spans,
    masking: Masking,
    noise: Noise,
    cache: KVCache | None,
    implementation: Implementation,
) -> tuple[KVCache | None, Array]:
    """Attends to the given keys and, if there is a cache, to those before them."""
    query, key, value = projected
    if cache is None:
        pattern = masking.pattern(queries, keys, noise)
        return None, attend(Heads(query.astype(key.dtype), key, value, pattern), implementation)
    extended = cache.append(key, value, queries)
    pattern = masking.pattern(queries, extended.spans, noise, cache.lengths)
    pattern = dataclasses.replace(pattern, bounds=(masking.bounds[0], cache.max_length))
    heads = Heads(query.astype(cache.keys.dtype), *extended.flat(), pattern)
    return extended, attend(heads, implementation).astype(query.dtype)


def without_unseen(rows: Array, keys: Segments, masking: Masking) -> Array:
    """Zeroes the keys that a mask or bias hides from every query.

    Attention ignores them, but a NaN in one would still reach the gradient of its projection.
    """
    for dense in (masking.mask, None if masking.bias is None else masking.bias != -jnp.inf):
        if dense is not None and 0 not in dense.shape:
            seen = jnp.any(dense, (1, 2)).at[keys.ids, keys.positions].get(mode="clip")
            rows = select_rows(seen, rows)
    return rows


@compiled_unless_swapped("dtype", "implementation")
def _apply(
    params: AttentionParams,
    forms: tuple[Form, Form | None, Form | None],
    masking: Masking,
    noise: Noise,
    cache: KVCache | None,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[KVCache | None, PyTree]:
    opened = Opened.of(forms)
    _, queries, keys, valid = opened
    params = prepare(params, dtype, noise)
    projected = _project(params, opened, masking, cache, dtype, implementation)
    cache, y = attend_with_cache(
        projected, queries, keys, masking, params.dropout, cache, implementation
    )
    y = _map(
        lambda y: params.merge(y).astype(dtype), [y], queries.total, implementation=implementation
    )
    return cache, forms[0].close(y, queries, valid if cache is None else cache.valid)


_map = partial(map_rows, caller="MultiHeadAttention")


def _project(
    params: AttentionParams,
    opened: Opened,
    masking: Masking,
    cache: KVCache | None,
    dtype: DTypeLike,
    implementation: Implementation,
) -> tuple[Array, Array, Array]:
    (query, key, value), queries, keys, _ = opened
    run = partial(_map, implementation=implementation)

    def project_keys(positions: Array, *rows: Array) -> tuple[Array, Array]:
        return params.keys_and_values(rows[0], rows[-1], positions, dtype)

    sources = [without_unseen(x, keys, masking) for x in ([key] if value is key else [key, value])]
    key, value = run(project_keys, [positions_of(keys, cache), *sources], keys.total)
    rows = [query, positions_of(queries, cache)]
    return run(partial(params.queries, dtype=dtype), rows, queries.total), key, value


@compiled_unless_swapped()
def _weights(
    params: AttentionParams, forms: tuple[Form, Form | None, Form | None], masking: Masking
) -> Array:
    opened = Opened.of(forms)
    dtype = parts_dtype(None, params, *(x.dtype for x in opened.rows))
    # The keys stand in for the values, which play no part.
    params = prepare(dataclasses.replace(params, value=params.key), dtype, Noise())
    query, key, _ = _project(params, opened, masking, None, dtype, "auto")
    pattern = masking.pattern(opened.queries, opened.keys, Noise())
    return weights_of(Heads(query, key, key, pattern), opened.valid)
