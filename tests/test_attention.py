"""The attention kernel against NumPy, at every size; positions, dropout, caches and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq
from jaxseq import Ragged
from tests.helpers import assert_close, assert_zero, normal, ragged, randomised, run_onnx, score


def brute_force(query, key, value, before, after):
    key, value = (np.repeat(x, query.shape[1] // x.shape[1], axis=1) for x in (key, value))
    y = np.zeros((*query.shape[:2], value.shape[2]))
    for at in range(len(query)):
        seen = slice(max(at - before, 0), at + after + 1)
        weights = np.exp(np.einsum("hd,khd->hk", query[at], key[seen]) / np.sqrt(query.shape[2]))
        y[at] = np.einsum("hk,khd->hd", weights / weights.sum(1, keepdims=True), value[seen])
    return y


@functools.partial(jax.jit, static_argnums=(1, 2))
def with_gradients(inputs, options, implementation):
    def loss(*values):
        batches = map(Ragged.with_flat_values, inputs, values, strict=True)
        y = jaxseq.dot_product_attention(
            *batches, **dict(options), dropout_key=jax.random.key(0), implementation=implementation
        )
        return score(y), y

    return jax.grad(loss, (0, 1, 2), has_aux=True)(*(x.values for x in inputs))


SIZES = st.integers(0, 70) | st.sampled_from([15, 16, 17, 31, 32, 33, 63, 64, 65])


@pytest.mark.parametrize(
    ("options", "reach"),
    [
        ({}, (99, 99)),
        pytest.param({"is_causal": True}, (99, 0), marks=pytest.mark.exhaustive),
        pytest.param({"window": (20, 3)}, (20, 3), marks=pytest.mark.exhaustive),
        ({"window": 5, "is_causal": True}, (5, 0)),
        ({"dropout_rate": 0.3}, None),
    ],
)
@given(lengths=st.lists(st.tuples(SIZES, SIZES), min_size=4, max_size=4))
def test_any_lengths_agree_with_brute_force(options, reach, lengths):
    queries, keys = zip(*lengths, strict=True)
    shapes = (queries, 16, 3), (keys, 2, 3), (keys, 2, 5)
    inputs = [ragged(i, n, *token, spare=280 - sum(n)) for i, (n, *token) in enumerate(shapes)]
    options = tuple(options.items())
    expected = with_gradients(inputs, options, "reference")
    for implementation in ("narrow", "wide"):
        assert_close(with_gradients(inputs, options, implementation), expected, 1e-4)
    if reach:
        sequences = zip(*(x.to_list() for x in inputs), strict=True)
        assert_close(expected[1].to_list(), [brute_force(*x, *reach) for x in sequences], 1e-4)


@given(
    total=st.integers(0, 1100) | st.sampled_from([128, 129, 220, 221, 384, 385, 513, 1025, 1100])
)
def test_token_wise_chunks_agree_with_the_reference(total):
    x = ragged(0, [total // 3, total - total // 3], 4, spare=1100 - total)
    assert_close(encode(x, "narrow"), encode(x, "reference"), 1e-4)


@functools.partial(jax.jit, static_argnums=1)
def encode(x, implementation):
    def loss(params, values):
        options = {
            "dropout_rate": 0.2,
            "dropout_key": jax.random.key(0),
            "implementation": implementation,
        }
        y = jaxseq.apply_encoder(params, x.with_flat_values(values), **options)
        return score(y), y

    params = randomised(jaxseq.init_encoder_layer, 4, 1, activation="gelu")
    return jax.grad(loss, (0, 1), has_aux=True)(params, x.values)


@pytest.mark.parametrize("shape", [(2, 2, 40, 40), (1, 2, 40, 1), (2, 1, 1, 40)])
def test_a_bias_across_tiles_agrees_with_the_reference(shape):
    def loss(bias, implementation):
        x, options = normal(0, 2, 40, 2, 3), {"lengths": [40, 19], "is_causal": True}
        return score(
            jaxseq.dot_product_attention(
                x, x, x, bias=bias, implementation=implementation, **options
            )
        )

    run = jax.jit(jax.value_and_grad(loss), static_argnums=1)
    assert_close(run(normal(1, *shape), "auto"), run(normal(1, *shape), "reference"))


def test_padding_does_not_reach_a_learnt_scale_a_bias_or_the_weights():
    lengths = np.array([40, 19])
    live = np.arange(40)[None, :] < lengths[:, None]
    params = randomised(jaxseq.init_attention, 6, 2)

    @jax.jit
    @jax.grad
    def gradients(learnt, filler):
        params, scale, bias = learnt
        x = jnp.where(live[..., None], normal(0, 2, 40, 6), filler)
        bias = jnp.where(live[:, None, :, None] & live[:, None, None, :], bias, filler)
        heads = x.reshape(2, 40, 2, 3)
        y = jaxseq.dot_product_attention(
            heads, heads, heads, lengths=lengths, scale=scale, bias=bias
        )
        return score((y, jaxseq.attention_weights(params, x, lengths=lengths)))

    learnt = params, 0.5, normal(1, 2, 2, 40, 40)
    assert_close(gradients(learnt, np.nan), gradients(learnt, 0.0))


def test_spare_rows_do_not_reach_a_learnt_scale():
    def loss(scale, spare):
        x = ragged(0, [3, 2], 2, 4, spare=spare)
        return score(jaxseq.dot_product_attention(x, x, x, scale=scale))

    assert_close(jax.grad(loss)(0.5, 4), jax.grad(loss)(0.5, 0))


def test_a_query_with_no_keys_attends_to_zero():
    x, mask = normal(0, 1, 3, 1, 2), np.array([False, True, True]).reshape(1, 1, 1, 3)

    def first(x, **masking):
        return jaxseq.dot_product_attention(x, x, x, is_causal=True, **masking)[0, 0].sum()

    assert_zero(jax.value_and_grad(first)(x, mask=mask))
    assert_zero(jax.value_and_grad(first)(x, bias=np.where(mask, 0, -np.inf).astype("f")))


BAD = np.array([np.nan, np.inf, -np.inf], np.float32)
LAST_THREE = np.arange(7).reshape(1, 1, 1, 7) >= 4
HIDING = {
    "causal": {"is_causal": True},
    "window": {"window": (2, 0)},
    "mask": {"mask": ~LAST_THREE},
    "bias": {"bias": np.where(LAST_THREE, -np.inf, 0).astype("f")},
    "score_mod": {"score_mod": lambda score, h, q, k: score + jnp.where(k >= 4, -jnp.inf, 0)},
}


@pytest.mark.parametrize(
    ("hiding", "implementation"),
    [*((name, "narrow") for name in HIDING), ("bias", "reference"), ("score_mod", "reference")],
)
def test_bad_numbers_that_no_query_sees_reach_no_output_or_gradient(hiding, implementation):
    @jax.jit
    @functools.partial(jax.grad, has_aux=True)
    def run(inputs):
        y = jaxseq.dot_product_attention(*inputs, **HIDING[hiding], implementation=implementation)
        return score(y), y

    clean = [normal(0, 1, 4, 2, 3), normal(1, 1, 7, 1, 3), normal(2, 1, 7, 1, 3)]
    for spoilt in (1, 2):
        inputs = [x.copy() for x in clean]
        inputs[spoilt][0, 4:, 0, 1] = BAD
        assert_close(run(inputs), run(clean))


@pytest.mark.parametrize("implementation", ["narrow", "reference", "onnx"])
def test_bad_numbers_reach_exactly_the_queries_that_see_them(implementation):
    def attend(*inputs, implementation="auto"):
        return jaxseq.dot_product_attention(*inputs, window=(1, 0), implementation=implementation)

    clean = [normal(0, 1, 9, 1, 3), normal(1, 1, 9, 1, 3), normal(2, 1, 9, 1, 2)]
    if implementation == "onnx":
        types = (jax.ShapeDtypeStruct(x.shape, x.dtype) for x in clean)
        exported = run_onnx(jaxseq.onnx.export(attend, *types))

    def run(inputs):
        if implementation == "onnx":
            return exported(inputs)[0][0]
        return np.asarray(attend(*inputs, implementation=implementation)[0])

    sees = np.arange(9) % 3 < 2
    for spoilt in (1, 2):
        inputs = [x.copy() for x in clean]
        inputs[spoilt][0, ::3, 0, 1] = BAD
        assert np.isnan(run(inputs)[sees]).all()
        assert_close(run(inputs)[~sees], run(clean)[~sees])


def test_one_query_reads_nothing_outside_its_window():
    query, key = normal(0, 1, 1, 1, 3), normal(1, 1, 4, 1, 3)
    key[0, 1:, 0, 0] = BAD
    assert_close(jaxseq.dot_product_attention(query, key, key, is_causal=True), key[:, :1])


def test_gradients_survive_a_large_shift_of_the_scores():
    @jax.jit
    @jax.grad
    def gradient(value, shift):
        zeros, bias = jnp.zeros((1, 6, 1, 2)), jnp.full((1, 1, 1, 1), shift)
        return score(jaxseq.dot_product_attention(zeros, zeros, value, bias=bias))

    value = normal(0, 1, 6, 1, 2)
    for shift in (3e4, -1e12, float(np.finfo("f").min)):
        assert_close(gradient(value, shift), gradient(value, 0.0))


@pytest.mark.parametrize("implementation", ["narrow", "reference"])
def test_half_precision_gradients_count_every_term(implementation):
    def loss(learnt):
        value, bias, scale = learnt
        query, key = jnp.ones((300, 2, 2, 1), value.dtype), jnp.zeros_like(value) + signs * 2**-9
        y = jaxseq.dot_product_attention(
            query, key, value, bias=bias, scale=scale, implementation=implementation
        )
        return y.sum(dtype="float32")

    signs = np.tile(np.array([1, -1], jnp.bfloat16).reshape(1, 2, 1, 1), (300, 1, 1, 1))
    learnt = signs, jnp.zeros((1, 1, 1, 2), "bfloat16"), jnp.zeros((), "bfloat16")
    expected = np.full(signs.shape, 2), np.array([[[[600, -600]]]]), np.array(1200 * 2**-9)
    assert_close(jax.jit(jax.grad(loss))(learnt), expected, 1e-2)


@pytest.mark.parametrize("window", [2**31 - 1, (2**70, np.uint64(2**63)), np.uint8(255)])
def test_a_huge_window_hides_nothing(window):
    x = normal(0, 1, 5, 1, 2)
    assert_close(
        jaxseq.dot_product_attention(x, x, x, window=window)[0], brute_force(*x[[0] * 3], 9, 9)
    )


@pytest.mark.parametrize("capacities", [(9, 5), (5, 9)])
def test_keys_and_values_may_have_different_capacities(capacities):
    query = ragged(0, [2, 1], 1, 3)
    key, value = (ragged(i, [3, 2], 1, 3, spare=n - 5) for i, n in enumerate(capacities, 1))
    expected = [brute_force(*x, 9, 9) for x in zip(query, key, value, strict=True)]
    assert_close(jaxseq.dot_product_attention(query, key, value).to_list(), expected)


def test_a_second_derivative_needs_memory_for_tokens_only():
    def loss(values):
        x = Ragged(values, [64] * 256)
        return score(jaxseq.dot_product_attention(x, x, x))

    values = jax.ShapeDtypeStruct((64 * 256, 2, 16), "float32")
    penalty = jax.jit(jax.grad(lambda values: score(jax.grad(loss)(values))))
    used = penalty.lower(values).compile().memory_analysis().temp_size_in_bytes
    assert used < 50 * 4 * values.size  # One sequence padded to the capacity would take 1,000.


def test_weights_explain_the_output():
    query, key, value = normal(0, 2, 3, 2, 4), normal(1, 2, 5, 2, 4), normal(2, 2, 5, 2, 4)
    options = {"lengths": [3, 2], "key_lengths": [0, 4], "window": 1, "scale": 0.3}
    weights = jaxseq.dot_product_attention_weights(query, key, **options)
    y = jaxseq.dot_product_attention(query, key, value, **options)
    assert_close(np.einsum("bhqk,bkhd->bqhd", weights, value), y)


def test_attention_dropout_drops_weights_at_its_rate():
    zeros, values = jnp.zeros((4, 50, 2, 1)), jnp.broadcast_to(jnp.eye(50)[:, None], (4, 50, 2, 50))
    weights = jaxseq.dot_product_attention(
        zeros, zeros + 0, values, dropout_rate=0.2, dropout_key=jax.random.key(0)
    )
    assert_close(np.unique(weights), np.array([0, 1 / 40]))
    assert np.mean(weights == 0) == pytest.approx(0.2, abs=0.01)
    assert len(np.unique(np.asarray(weights).reshape(400, 50), axis=0)) == 400


def test_encodings_follow_their_formulas():
    positions, x = np.array([0, 1, 7]), normal(0, 3, 2, 4)
    angles = positions[:, None] * 100.0 ** -np.array([[0, 0.5]])
    waves = np.stack([np.sin(angles), np.cos(angles)], axis=2).reshape(3, 4)
    assert_close(jaxseq.sinusoidal_encoding(positions, 4, base=100.0), waves)
    turned = (x[..., :2] + 1j * x[..., 2:]) * np.exp(1j * angles)[:, None]
    assert_close(
        jaxseq.rotary_encoding(x, positions, base=100.0),
        np.concatenate([turned.real, turned.imag], 2),
    )


def test_angles_are_accurate_at_large_positions():
    positions, x = np.int32([-70_001, 131_071, 2**24 + 1, 2**31 - 1]), normal(0, 4, 1, 8)

    def rotated(frequencies, rows=4):
        angles = positions[:, None] * np.float64(frequencies)[None]
        turned = (x[..., :4] + 1j * x[..., 4:]) * np.exp(1j * angles)[:, None]
        return np.concatenate([turned.real, turned.imag], 2)[:rows]

    frequencies = 1e4 ** -(np.arange(4) / 4)
    sines = np.sin(positions[:, None] * frequencies[None])
    assert_close(jaxseq.sinusoidal_encoding(positions, 8)[:, ::2], sines, 2e-6)
    assert_close(jaxseq.rotary_encoding(x, positions), rotated(frequencies), 2e-6)
    given = [2.9, 0.3, 1e-3, 1e-7]
    assert_close(jaxseq.rotary_encoding(x, positions, frequencies=given), rotated(given), 2e-6)
    traced = jax.jit(lambda given: jaxseq.rotary_encoding(x, positions, frequencies=given))
    assert_close(traced(np.float32(given))[:2], rotated(np.float32(given), 2))
    assert "dot_general" not in str(jax.make_jaxpr(jaxseq.rotary_encoding)(x, positions))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"frequencies": [1.0]}, r"`frequencies` must be \[pairs=2\]"),
        ({"frequencies": [1.0, 0.1], "base": 9.0}, "not both"),
        ({"base": 0}, "`base` must be a positive"),
        ({"positions": np.array([2**32])}, "`positions` must fit in int32"),
    ],
)
def test_rotary_encoding_names_what_is_wrong(options, message):
    with pytest.raises(ValueError, match=message):
        jaxseq.rotary_encoding(normal(0, 1, 1, 4), **{"positions": np.array([3])} | options)


def test_rotary_attention_rotates_queries_and_keys():
    params, x = randomised(jaxseq.init_attention, 4, 2, rotary_base=9.0), ragged(0, [3, 2], 4)

    def heads(linear, rotate=True):
        rows = linear(x.values).reshape(5, 2, 2)
        return x.with_flat_values(
            jaxseq.rotary_encoding(rows, x.positions, base=9.0) if rotate else rows
        )

    y = jaxseq.dot_product_attention(
        heads(params.query), heads(params.key), heads(params.value, False)
    )
    assert_close(jaxseq.apply_attention(params, x).values, params.merge(y.values))


@pytest.mark.quick
@pytest.mark.parametrize("kind", ["attention", "encoder", "decoder"])
@pytest.mark.parametrize("window", [None, 2])
def test_cached_steps_equal_one_call(kind, window):
    params = randomised(getattr(jaxseq, f"init_{kind}"), 8, 4, num_key_heads=2, rotary_base=50.0)
    x, memory = ragged(0, [9, 2, 5], 8), ragged(1, [3, 4, 0], 8, spare=2)
    if kind == "decoder":
        whole = jaxseq.apply_decoder(params, x, memory, window=window)
        cache = jaxseq.init_decoder_cache(params, memory, 9)
    else:
        whole = getattr(jaxseq, f"apply_{kind}")(params, x, is_causal=True, window=window)
        cache = getattr(jaxseq, f"init_{kind}_cache")(params, 3, 9)
    step = jaxseq.step_attention if kind == "attention" else jaxseq.step_transformer
    for counts in np.array([[4, 0, 1], [1, 1, 1], [0, 0, 0], [4, 1, 3]]):
        expected = jaxseq.sequence_slice(whole, cache.lengths, counts)
        cache, y = step(
            params, cache, jaxseq.sequence_slice(x, cache.lengths, counts), window=window
        )
        assert_close(y, expected, 1e-4)


def test_overflow_is_never_silent():
    params, x = randomised(jaxseq.init_encoder, 4, 2), normal(0, 2, 3, 4)
    cache, _ = jaxseq.step_transformer(params, jaxseq.init_encoder_cache(params, 2, 4), x, [3, 1])
    step = jax.jit(jaxseq.step_transformer)
    for raising in (jaxseq.step_transformer, jaxseq.checked(step)):
        with pytest.raises(jaxseq.LengthError, match="needs 6 places, and it has 4"):
            raising(params, cache, x)
    cache, y = step(params, cache, x)
    assert np.isnan(y).all()
    assert np.isnan(step(params, cache, x[:, :1])[1]).all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (
            {"mask": np.ones((3, 3), bool)},
            r"`mask` must be \[batch=3, heads=2, queries=3, keys=3\]",
        ),
        ({"mask": np.ones((3, 2, 3, 3), "f")}, "`mask` must be boolean"),
        ({"bias": np.ones((3, 2, 3, 3), bool)}, "`bias` must be floating"),
        ({"mask": np.ones((2, 1, 1, 3), bool)}, "`mask` must be"),
        ({"key": np.ones((1, 3, 4), "f")}, "`key` must be"),
        ({"key": np.ones((3, 3, 4), "f"), "lengths": [1, 2, 3]}, "Pass `key_lengths` too"),
        ({"value": np.ones((3, 2, 4), "f")}, "`value` must be"),
        ({"value": ragged(0, [3, 3, 3], 4)}, "same form"),
        ({"key": ragged(0, [3, 3, 3], 4), "value": ragged(0, [4, 2, 3], 4)}, "same lengths"),
        (
            {"key": ragged(0, [3, 3, 3], 4), "mask": np.ones((1, 1, 1, 1), bool)},
            "needs padded input",
        ),
        ({"window": -1}, "`window` must be at least 0"),
    ],
)
def test_it_names_what_is_wrong(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxseq.apply_attention(
            randomised(jaxseq.init_attention, 4, 2), np.ones((3, 3, 4), "f"), **options
        )
