"""Scaled dot-product attention on queries, keys and values that are already split into heads."""

from typing import NamedTuple

import jax.numpy as jnp
from jaxtyping import Array, Float, PyTree

from jaxseq.attention.dense import dense_weights
from jaxseq.attention.kernel import attend
from jaxseq.attention.masks import Masking, ScoreMod, Window, as_forms, as_masking
from jaxseq.attention.tiles import Heads
from jaxseq.core.backends import Implementation
from jaxseq.core.checks import Axes, Lengths, check_sizes
from jaxseq.core.compiling import compiled
from jaxseq.core.dropout import Noise
from jaxseq.core.numerics import accumulation_dtype, cast, compute_dtype
from jaxseq.ragged.forms import Form, Sequences
from jaxseq.ragged.segments import Segments, arange, poison, select_rows, take_rows

_Forms = tuple[Form, Form | None, Form | None]
_Scale = float | Array | None
_TOKENS = "heads dim", "key_heads dim", "key_heads value_dim"


def dot_product_attention[SameForm: Sequences](
    query: SameForm,
    key: Sequences,
    value: Sequences,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    scale: float | Array | None = None,
    batch_first: bool = True,
    dropout_rate: float = 0.0,
    dropout_key: Array | None = None,
    implementation: Implementation = "auto",
) -> SameForm:
    """Attends within each sequence, in memory that is linear in the tokens.

    Args:
        query: A `Ragged` or `PackedSequence` of tokens `[heads, dim]`, or a padded array
            `[batch, time, heads, dim]`.
        key: Tokens `[key_heads, dim]`. Consecutive query heads share a key head.
        value: Tokens `[key_heads, value_dim]`, in the same form as `key`.
        lengths: For a padded `query`, `[batch]`.
        key_lengths: For a padded `key` and `value`, `[batch]`.
        is_causal: Whether the query at position `i` sees only the keys up to position `i`.
        window: How many positions it sees before and after its own: a number for both, or a pair.
        mask: For padded input, boolean `[batch, heads, queries, keys]`, True to keep. Any axis may
            have size 1, and is then shared.
        bias: For padded input, floats to add to the scores, shaped like a mask.
        score_mod: `(score, head, query_position, key_position) -> score`, on scalars. It runs after
            `scale` and before `bias` and the masks. Arrays that it closes over get gradients.
        scale: Multiplies the scores. It defaults to `1 / sqrt(dim)`.
        batch_first: Whether padded arrays have their batch axis before their time axis.
        dropout_rate: Applies to the attention weights.
        dropout_key: Needed if `dropout_rate` is not zero.
        implementation: How to run it; see `Implementation`.

    Returns:
        Tokens `[heads, value_dim]` in the form of `query`. A query with no keys gets zero.

    Example:
        >>> x = jaxseq.Ragged(jnp.arange(3.0).reshape(3, 1, 1), [2, 1])
        >>> jaxseq.dot_product_attention(x, x, x, scale=0.0).values.ravel().tolist()
        [0.5, 0.5, 2.0]
    """
    axes = Axes("dot_product_attention")
    forms = as_forms(axes, (query, key, value), lengths, key_lengths, _TOKENS, batch_first)
    check_heads(axes.caller, axes["heads"], axes["key_heads"])
    masking = as_masking(
        axes,
        forms[0],
        forms[1] or forms[0],
        is_causal=is_causal,
        window=window,
        mask=mask,
        bias=bias,
        score_mod=score_mod,
    )
    noise = Noise.of(axes.caller, dropout_rate, dropout_key)
    return _attend(forms, masking, noise, scale, implementation)


def dot_product_attention_weights(
    query: Sequences,
    key: Sequences,
    *,
    lengths: Lengths | None = None,
    key_lengths: Lengths | None = None,
    is_causal: bool = False,
    window: Window = None,
    mask: Array | None = None,
    bias: Array | None = None,
    score_mod: ScoreMod | None = None,
    scale: float | Array | None = None,
    batch_first: bool = True,
) -> Float[Array, "batch heads time key_time"]:
    """Returns the weights of `dot_product_attention`, `[batch, heads, time, key_time]`.

    It takes that function's arguments. A `Ragged` needs a `max_length`, which gives the size of
    its axis in the result.
    """
    axes = Axes("dot_product_attention_weights")
    tokens = (*_TOKENS[:2], None)
    forms = as_forms(axes, (query, key, None), lengths, key_lengths, tokens, batch_first)
    check_heads(axes.caller, axes["heads"], axes["key_heads"])
    masking = as_masking(
        axes,
        forms[0],
        forms[1] or forms[0],
        is_causal=is_causal,
        window=window,
        mask=mask,
        bias=bias,
        score_mod=score_mod,
    )
    return _weights(forms, masking, scale)


def check_heads(caller: str, heads: int, key_heads: int) -> None:
    """Raises unless the query heads share the key heads evenly."""
    check_sizes(caller, num_heads=heads, num_key_heads=key_heads)
    if heads % key_heads:
        raise ValueError(
            f"{caller}: {heads} query heads cannot share {key_heads} key heads evenly."
        )


class Opened(NamedTuple):
    """The flat rows of a query, key and value, and where their sequences lie."""

    rows: tuple[Array, Array, Array]
    queries: Segments
    keys: Segments
    valid: Array

    @classmethod
    def of(cls, forms: _Forms) -> Opened:
        """Opens the result of `as_forms`."""
        query, queries = forms[0].open()
        key, keys = (query, queries) if forms[1] is None else forms[1].open()
        value, values = (key, keys) if forms[2] is None else forms[2].open()
        valid = queries.valid & keys.valid & values.valid & jnp.all(keys.lengths == values.lengths)
        if value.shape[0] != key.shape[0]:  # Only spare rows are cut off or added.
            value = take_rows(value, arange(key.shape[0]))
        return cls((query, key, value), queries, keys, valid)


def weights_of(heads: Heads, valid: Array) -> Array:
    """All the weights, padded to the static bounds on the lengths."""
    queries, keys = heads.pattern.bounds
    if queries is None or keys is None:
        raise ValueError(
            "Attention weights are padded, so a Ragged needs a bound on its lengths. "
            "Give it one with `with_max_length`, or pad it with `to_padded`."
        )
    weights = dense_weights(heads, arange(heads.batch), (queries, keys))
    return poison(weights.astype(heads.query.dtype), valid)


@compiled("implementation")
def _attend(
    forms: _Forms, masking: Masking, noise: Noise, scale: _Scale, implementation: Implementation
) -> PyTree:
    opened = Opened.of(forms)
    y = attend(_heads(opened, masking, noise, scale), implementation)
    return forms[0].close(y, opened.queries, opened.valid)


@compiled()
def _weights(forms: _Forms, masking: Masking, scale: _Scale) -> Array:
    opened = Opened.of(forms)
    return weights_of(_heads(opened, masking, Noise(), scale), opened.valid)


def _heads(opened: Opened, masking: Masking, noise: Noise, scale: _Scale) -> Heads:
    query, key, value = cast(opened.rows, compute_dtype(None, opened.rows))
    scale = query.shape[2] ** -0.5 if scale is None else scale
    # A learnt scale's gradient is a sum over the rows: in float32, and without the spare ones.
    scaled = select_rows(opened.queries.live, query).astype(accumulation_dtype(query.dtype)) * scale
    pattern = masking.pattern(opened.queries, opened.keys, noise)
    return Heads(scaled.astype(query.dtype), key, value, pattern)
