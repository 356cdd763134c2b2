"""Every layer and operation, behind one signature: `(params, first, second, **options)`.

`first` and `second` are `Given` batches of tokens `[WIDTH]`, with different lengths.
"""

import dataclasses
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

import jaxseq
from tests.helpers import normal, randomised

WIDTH = 4


class Given(NamedTuple):
    x: Any
    lengths: Any = None

    @property
    def batch(self):
        return jax.tree.leaves(self)[-1].shape[0]

    def map(self, fn):
        """Changes the tokens alone, padding included."""
        tokens, *rest = jax.tree.leaves(self.x)
        return jax.tree.structure(self.x).unflatten([fn(tokens), *rest])


@dataclasses.dataclass(frozen=True)
class Case:
    name: str
    covers: str
    """The public names that it calls."""
    apply: Callable
    """Returns a pair: results in the form of `first`, and results `[batch, ...]`."""
    init: Callable = dict
    is_layer: bool = True
    """Whether it takes every form and has several implementations."""
    has_backends: bool = True
    uses_second: bool = False


def _recurrent(params, a, b, **options):
    y, state = jaxseq.apply_recurrent(params, a.x, a.lengths, **options)
    return y, jax.tree.map(lambda leaf: leaf.swapaxes(0, 1), state)


def _minimal_gru(params, state, x):
    gate, candidate = jnp.split(jnp.concatenate([x, state["h"]], axis=1) @ params, 2, axis=1)
    h = state["h"] + jax.nn.sigmoid(gate) * (jnp.tanh(candidate) - state["h"])
    return {"h": h, "steps": state["steps"] + 1}, h


def _custom(params, a, b, **options):
    state = {"h": jnp.zeros((a.batch, 3), params.dtype), "steps": jnp.zeros(a.batch, jnp.int32)}
    return jaxseq.scan_sequences(
        _minimal_gru, params, a.x, state, lengths=a.lengths, reverse=True, **options
    )


def _linear_scan(params, a, b, **options):
    gates = a.map(lambda x: 0.5 * x)
    return jaxseq.linear_scan(gates, a.x, lengths=a.lengths, **options)


def _split_heads(given, heads):
    return given.map(lambda x: x[..., : 2 * heads].reshape(*x.shape[:-1], heads, 2))


def _dot_product(params, a, b, **options):
    query, key = _split_heads(a, 2), _split_heads(b, 1)
    lengths = {"lengths": a.lengths, "key_lengths": b.lengths}
    return jaxseq.dot_product_attention(query, key, key, **lengths, **options), ()


def _self_attention(params, a, b, **options):
    return jaxseq.apply_attention(params, a.x, lengths=a.lengths, window=(2, 1), **options), ()


def _cross_attention(params, a, b, **options):
    return jaxseq.apply_attention(
        params, a.x, b.x, lengths=a.lengths, key_lengths=b.lengths, **options
    ), ()


def _encoder(params, a, b, **options):
    return jaxseq.apply_encoder(params, a.x, a.lengths, **options), ()


def _modern_encoder(params, a, b, **options):
    def alibi(score, head, q, k):
        return score - params["slopes"][head] * jnp.abs(q - k)

    return _encoder(params["layer"], a, b, is_causal=True, score_mod=alibi, **options)


def _modern_weights():
    options = {"norm": "rms", "gated_mlp": True, "activation": "silu", "norm_first": True}
    layer = _weights(jaxseq.init_encoder_layer, 2, **options, **_SMALL)()
    return {"layer": layer, "slopes": jnp.array([0.5, 0.25])}


def _decoder(params, a, b, **options):
    return jaxseq.apply_decoder(
        params, a.x, b.x, lengths=a.lengths, memory_lengths=b.lengths, **options
    ), ()


def _transformer(params, a, b, **options):
    lengths = {"src_lengths": b.lengths, "tgt_lengths": a.lengths}
    return jaxseq.apply_transformer(params, b.x, a.x, **lengths, **options), ()


def _cached_decoder(params, a, b, **options):
    cache = jaxseq.init_decoder_cache(params, b.x, 12, memory_lengths=b.lengths, **options)
    return jaxseq.step_transformer(params, cache, a.x, a.lengths, **options)[1], ()


def _cached_attention(params, a, b, **options):
    cache, _ = jaxseq.step_attention(
        params, jaxseq.init_attention_cache(params, a.batch, 24), *b, **options
    )
    return jaxseq.step_attention(params, cache, *a, **options)[1], ()


def _ids(given, count=WIDTH):
    return given.map(lambda x: jnp.argmax(x[..., :count], axis=-1).astype(jnp.int32))


def _crf(params, a, b, **options):
    tags, best = jaxseq.crf_decode(params, a.x, a.lengths, **options)
    return tags, (jaxseq.crf_log_likelihood(params, a.x, _ids(a), a.lengths, **options), best)


def _ctc(params, a, b, **options):
    lengths = {"lengths": a.lengths, "label_lengths": b.lengths}
    loss = jaxseq.ctc_loss(a.x, _ids(b, 3), **lengths, blank_id=3, **options)
    greedy = jaxseq.ctc_greedy_decode(a.x, a.lengths, **options).to_padded(12)
    return (), (jnp.where(jnp.isinf(loss), 0, loss), greedy)


def _ctc_align(params, a, b, **options):
    lengths = {"lengths": a.lengths, "label_lengths": b.lengths}
    path, score = jaxseq.ctc_align(a.x, _ids(b, 3), **lengths, blank_id=3, **options)
    return path, jnp.where(jnp.isinf(score), 0, score)


def _ctc_beam(params, a, b, **options):
    found, scores = jaxseq.ctc_beam_search(a.x, a.lengths, beam_size=2, **options)
    labels = found.values.to_padded(12).reshape(a.batch, 2, 12)
    return (), (jnp.where(jnp.isinf(scores), 0, scores), labels)


def _embedded(ids):
    return ids.map(lambda tokens: jnp.asarray(normal(0, WIDTH, 2))[tokens])


def _pools(params, a, b):
    modes = "sum", "mean", "sqrt", "max", "min", "first", "last"
    return (), [jaxseq.sequence_pool(a.x, mode) for mode in modes]


def _conv(params, a, b, **options):
    y = jaxseq.apply_conv(params[0], a.x, a.lengths, **options)
    cache = jaxseq.init_conv_cache(params[1], a.batch)
    return jaxseq.step_conv(params[1], cache, y, a.lengths, **options)[1], ()


def _conv_weights():
    dense = _weights(jaxseq.init_conv, WIDTH, 2, kernel_dilation=2)
    depthwise = _weights(jaxseq.init_conv, WIDTH, 2, padding="CAUSAL", feature_group_count=WIDTH)
    return dense(), depthwise()


def _strided(params, a, b):
    y = jaxseq.sequence_max_pool(a.x, 2, padding=(1, 1))
    y = jaxseq.apply_conv(params, jaxseq.sequence_conv(y, params.kernel))
    return jaxseq.sequence_avg_pool(y, 2), ()


def _norms(params, a, b, **options):
    scale, bias, mean, deviation = params
    options |= {"scale": scale, "bias": bias}
    y = jaxseq.apply_group_norm(a.x, a.lengths, num_groups=1, **options)
    stats = jaxseq.BatchStats(mean, 1 + deviation**2)
    return jaxseq.apply_batch_norm(stats, y, a.lengths, use_running_average=True, **options)[1], ()


def _selections(params, a, b):
    kept = jaxseq.sequence_filter(a.x, _ids(a) > 0)
    return jaxseq.sequence_truncate(jaxseq.sequence_cumsum(kept), 3), ()


def _scatter(params, a, b):
    updates = a.map(lambda x: x[:, 0])
    return (), jaxseq.sequence_scatter(
        jnp.zeros((a.batch, WIDTH), a.x.values.dtype), _ids(a), updates
    )


def _arithmetic(params, a, b):
    x, rows = a.x, a.x.values.shape[0]
    return (2 * x - x @ params) / (1 + x.with_capacity(rows + 3) ** 2) * (x > 0)


def _map_several(params, a, b):
    def fn(x, doubled, positions):
        return {"y": jnp.log(jnp.abs(x @ params)), "shift": doubled[:, :2] * positions[:, None]}

    results = a.x.map(fn, 2 * a.x, a.x.positions)
    return results["y"] + results["shift"]


def _operation(name, fn, init=dict, uses_second=False):
    def apply(params, a, b):
        return fn(params, a, b), ()

    covers = "" if name in ("map", "arithmetic") else f"sequence_{name}"
    return Case(name, covers, apply, init, False, False, uses_second)


def _weights(init, *sizes, **options):
    return partial(randomised, init, WIDTH, *sizes, **options)


_SMALL = {"mlp_features": 6}

CASES = [
    Case("rnn", "apply_recurrent", _recurrent, _weights(jaxseq.init_rnn, 3, activation="relu")),
    Case(
        "lstm",
        "apply_recurrent",
        _recurrent,
        _weights(jaxseq.init_lstm, 5, projection_features=3, bidirectional=True),
    ),
    Case("gru", "apply_recurrent", _recurrent, _weights(jaxseq.init_gru, 3, num_layers=2)),
    Case("custom", "scan_sequences", _custom, lambda: 0.4 * normal(0, WIDTH + 3, 6)),
    Case("linear_scan", "linear_scan", _linear_scan),
    Case("dot_product", "dot_product_attention", _dot_product, uses_second=True),
    Case(
        "self_attention",
        "apply_attention",
        _self_attention,
        _weights(jaxseq.init_attention, 2, rotary_base=100.0),
    ),
    Case(
        "cross_attention",
        "apply_attention",
        _cross_attention,
        _weights(jaxseq.init_attention, 2),
        uses_second=True,
    ),
    Case(
        "encoder",
        "apply_encoder",
        _encoder,
        _weights(jaxseq.init_encoder, 2, num_layers=3, norm_first=True, final_norm=True, **_SMALL),
    ),
    Case("modern_encoder", "apply_encoder", _modern_encoder, _modern_weights),
    Case(
        "decoder",
        "apply_decoder",
        _decoder,
        _weights(jaxseq.init_decoder_layer, 2, activation="gelu", **_SMALL),
        uses_second=True,
    ),
    Case(
        "transformer",
        "apply_transformer",
        _transformer,
        _weights(jaxseq.init_transformer, 2, num_encoder_layers=1, num_decoder_layers=1, **_SMALL),
        uses_second=True,
    ),
    Case(
        "cached_attention",
        "step_attention",
        _cached_attention,
        _weights(jaxseq.init_attention, 2),
        uses_second=True,
    ),
    Case(
        "cached_decoder",
        "step_transformer",
        _cached_decoder,
        _weights(jaxseq.init_decoder_layer, 2, **_SMALL),
        uses_second=True,
    ),
    Case(
        "crf",
        "crf_log_likelihood crf_decode",
        _crf,
        partial(randomised, lambda _: jaxseq.init_crf(WIDTH)),
    ),
    Case("ctc", "ctc_loss ctc_greedy_decode", _ctc, has_backends=False),
    Case("ctc_align", "ctc_align", _ctc_align, has_backends=False),
    Case("ctc_beam", "ctc_beam_search", _ctc_beam, has_backends=False),
    Case("conv", "apply_conv step_conv", _conv, _conv_weights),
    Case(
        "norms",
        "apply_group_norm apply_batch_norm",
        _norms,
        lambda: normal(0, 4, WIDTH),
        has_backends=False,
    ),
    Case("pool", "sequence_pool", _pools, is_layer=False, has_backends=False),
    Case("scatter", "sequence_scatter", _scatter, is_layer=False, has_backends=False),
    _operation("softmax", lambda _, a, b: jaxseq.sequence_softmax(a.x)),
    Case(
        "selections",
        "sequence_cumsum sequence_filter sequence_truncate",
        _selections,
        is_layer=False,
        has_backends=False,
    ),
    _operation("reverse", lambda _, a, b: jaxseq.sequence_reverse(a.x)),
    _operation("concat", lambda _, a, b: jaxseq.sequence_concat([a.x, b.x]), uses_second=True),
    _operation(
        "slice", lambda _, a, b: jaxseq.sequence_slice(a.x, a.x.lengths // 3, a.x.lengths // 2)
    ),
    _operation(
        "expand",
        lambda _, a, b: jaxseq.sequence_expand(jaxseq.sequence_pool(b.x, "sum"), a.x),
        uses_second=True,
    ),
    _operation("reshape", lambda _, a, b: jaxseq.sequence_reshape(a.x, 2)),
    Case(
        "strided",
        "sequence_conv sequence_max_pool sequence_avg_pool",
        _strided,
        _weights(jaxseq.init_conv, WIDTH, 3, strides=2),
        is_layer=False,
        has_backends=False,
    ),
    _operation("map", _map_several, lambda: normal(0, WIDTH, 2)),
    _operation("arithmetic", _arithmetic, lambda: normal(0, WIDTH, WIDTH)),
]

VARIANTS = {"rnn", "gru", "self_attention", "cross_attention", "encoder", "transformer"}
VARIANTS |= {"cached_attention", "cached_decoder", "ctc_align", "ctc_beam"}
"""These are slow to compile and share most of their code with other cases, so only an exhaustive
run has them."""

INTEGER_CASES = [
    _operation("erase", lambda _, a, b: _embedded(jaxseq.sequence_erase(_ids(a), [1]))),
    _operation("enumerate", lambda _, a, b: _embedded(jaxseq.sequence_enumerate(_ids(a), 2))),
]
"""These have no gradient."""
