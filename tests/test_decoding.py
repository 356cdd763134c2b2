"""Searches against exhaustive ones."""

import itertools
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.tree_util import Partial

import jaxseq
from tests.helpers import as_lists, assert_close, normal, ragged, randomised

TABLE = normal(0, 3, 4)


def recurrent_step(params, state, tokens):
    state, y = jaxseq.gru_cell(params, state, jnp.asarray(TABLE)[tokens])
    return state, 2 * y @ TABLE.T


STEP = Partial(recurrent_step, randomised(jaxseq.init_gru_cell, 4, 4, scale=1.0))
STATE = normal(1, 3, 4)
START = np.array([1, 2, 1])


def all_hypotheses(index, max_length, penalty):
    """Best first. Token 0 ends one."""
    found = []

    def visit(state, last, tokens, total):
        if len(tokens) == max_length:
            return found.append((total / max_length**penalty, tokens))
        state, logits = STEP(state, np.array([last]))
        scores = total + np.asarray(jax.nn.log_softmax(logits))[0]
        found.append((scores[0] / (len(tokens) + 1) ** penalty, tokens))
        return [visit(state, token, [*tokens, token], scores[token]) for token in (1, 2)]

    visit(STATE[index : index + 1], START[index], [], 0.0)
    return sorted(found, reverse=True)


@pytest.mark.quick
@pytest.mark.parametrize("penalty", [0.0, 1.0, -0.5])
def test_a_wide_beam_is_exhaustive(penalty):
    options = {"beam_size": 40, "max_length": 4, "eos_id": 0, "length_penalty": penalty}
    hypotheses, scores = jaxseq.beam_search(STEP, STATE, START, **options)
    for index, found in enumerate(as_lists(hypotheses)):
        best, tokens = zip(*all_hypotheses(index, 4, penalty), strict=True)
        assert found == [*tokens, *[[]] * 9]
        assert_close(scores[index], np.array([*best, *[-np.inf] * 9]))


@pytest.mark.parametrize("early_stop", [False, True])
def test_a_narrow_beam_scores_truly_and_ignores_its_neighbours(early_stop):
    search = partial(
        jaxseq.beam_search,
        STEP,
        beam_size=2,
        max_length=5,
        eos_id=0,
        length_penalty=2.0,
        early_stop=early_stop,
    )
    hypotheses, scores = search(STATE, START)
    for index, found in enumerate(as_lists(hypotheses)):
        assert [found] == as_lists(search(STATE[index : index + 1], START[index : index + 1])[0])
        truth = {tuple(tokens): score for score, tokens in all_hypotheses(index, 5, 2.0)}
        assert_close(scores[index], np.array([truth[tuple(tokens)] for tokens in found]))


def test_early_stop_takes_the_first_to_end():
    def step(time, tokens):
        return time + 1, jnp.where(
            time[:, None] == 0, jnp.array([[0.1, 0.0]]), jnp.array([[-9.0, 0.0]])
        )

    search = partial(
        jaxseq.beam_search,
        step,
        np.zeros(1, int),
        [1],
        beam_size=1,
        max_length=3,
        eos_id=0,
        length_penalty=1.0,
    )
    assert as_lists(search(early_stop=True)[0]) == [[[]]]
    assert as_lists(search(early_stop=False)[0]) == [[[1, 1, 1]]]


@pytest.mark.parametrize("eos_id", [0, None])
def test_greedy_is_a_loop_a_beam_of_one_and_a_cold_sample(eos_id):
    state, tokens, columns = STATE, START, []
    for _ in range(6):
        state, logits = STEP(state, tokens)
        columns.append((tokens := logits.argmax(1)).tolist())
    expected = [
        list(itertools.takewhile(lambda x: x != eos_id, row)) for row in zip(*columns, strict=True)
    ]
    args, options = (STEP, STATE, START), {"max_length": 6, "eos_id": eos_id}
    assert as_lists(jaxseq.greedy_decode(*args, **options)) == expected
    assert as_lists(jaxseq.beam_search(*args, beam_size=1, **options)[0].values) == expected
    assert (
        as_lists(jaxseq.sample_decode(*args, key=jax.random.key(0), top_k=1, **options)) == expected
    )


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, [1, 4, 2, 3]),
        ({"temperature": 0.5}, [1, 16, 4, 9]),
        ({"top_k": 3}, [0, 4, 2, 3]),
        ({"top_p": 0.6}, [0, 4, 0, 3]),
        ({"top_k": 2, "top_p": 0.5}, [0, 4, 0, 0]),
    ],
)
def test_samples_have_the_right_frequencies(options, weights):
    def step(state, tokens):
        return state, jnp.tile(jnp.log(jnp.array([[1.0, 4, 2, 3]])), (len(tokens), 1))

    drawn = jaxseq.sample_decode(
        step, None, np.zeros(200, int), key=jax.random.key(0), max_length=100, **options
    )
    assert_close(
        np.bincount(drawn.values, minlength=4) / 20_000, np.array(weights) / sum(weights), 0.012
    )


DECODER, MEMORY = randomised(jaxseq.init_decoder, 4, 2, scale=1.0), ragged(0, [3, 0, 2], 4)


def cached_step(cache, tokens):
    x = jnp.asarray(TABLE)[tokens] + jaxseq.sinusoidal_encoding(cache.lengths, 4)
    cache, y = jaxseq.step_transformer(DECODER, cache, x[:, None])
    return cache, y[:, 0] @ TABLE.T


def test_a_cached_beam_scores_like_the_uncached_decoder():
    cache = jaxseq.init_decoder_cache(DECODER, MEMORY, 4)
    hypotheses, scores = jaxseq.beam_search(cached_step, cache, START, beam_size=2, max_length=4)
    tokens = np.asarray(hypotheses.flat_values).reshape(6, 4)
    x = TABLE[np.c_[START.repeat(2), tokens[:, :-1]]] + jaxseq.sinusoidal_encoding(
        np.arange(4)[None], 4
    )
    y = jaxseq.apply_decoder(DECODER, x, MEMORY.take(np.arange(3).repeat(2)))
    picked = np.take_along_axis(np.asarray(jax.nn.log_softmax(y @ TABLE.T)), tokens[..., None], 2)
    assert_close(scores, picked.sum((1, 2)).reshape(3, 2), 1e-4)


@pytest.mark.parametrize(
    "search", [jaxseq.greedy_decode, lambda *a, **k: jaxseq.beam_search(*a, beam_size=2, **k)[0]]
)
def test_a_cache_that_overflows_spoils_the_result(search):
    def decode():
        return search(
            cached_step, jaxseq.init_decoder_cache(DECODER, MEMORY, 2), START, max_length=3
        )

    with pytest.raises(jaxseq.LengthError, match="cache overflows"):
        decode()
    assert not jax.jit(decode)().is_valid()


@pytest.mark.parametrize(("batch", "max_length"), [(0, 3), (2, 0)])
def test_empty_searches(batch, max_length):
    args, options = (STEP, STATE[:batch], START[:batch]), {"max_length": max_length, "eos_id": 0}
    assert as_lists(jaxseq.greedy_decode(*args, **options)) == [[]] * batch
    assert as_lists(jaxseq.beam_search(*args, beam_size=2, **options)[0]) == [[[], []]] * batch


def test_a_plain_step_function_sees_weights_change():
    favourite = [1]

    def step(state, tokens):
        return state, jax.nn.one_hot(tokens * 0 + favourite[0], 3)

    for favourite[0] in (1, 2):
        assert as_lists(jaxseq.greedy_decode(step, None, [0], max_length=1)) == [favourite]


SEARCHES = {
    "greedy": jaxseq.greedy_decode,
    "sampled": partial(jaxseq.sample_decode, key=jax.random.key(0), top_p=0.9),
    "beam": lambda *a, **k: jaxseq.beam_search(*a, beam_size=2, **k)[0].values.take(
        2 * np.arange(len(a[2]))
    ),
}
each_search = pytest.mark.parametrize("search", SEARCHES.values(), ids=list(SEARCHES))
ATTENTION = randomised(jaxseq.init_attention, 4, 2)


def count_up(cache, tokens):
    """Only the next integer may follow. An overflow shows as NaN."""
    cache, y = jaxseq.step_attention(ATTENTION, cache, jnp.ones((len(tokens), 1, 4)))
    return cache, jnp.log(jax.nn.one_hot(tokens + 1, 8)) + 0 * y[:, 0, :1]


@each_search
def test_rows_that_have_ended_or_never_began_overflow_no_cache(search):
    cache = jaxseq.init_attention_cache(ATTENTION, 4, 5)._replace(lengths=np.int32([3, 0, 5, 4]))
    options = {"max_length": 9, "eos_id": (7, 5), "mask": [True, True, False, True]}
    found = search(Partial(count_up), cache, [5, 0, 0, 4], **options)
    assert as_lists(found) == [[6], [1, 2, 3, 4], [], []]


def look_up(table, state, tokens):
    return state, table[tokens]


@each_search
def test_logits_that_are_not_finite(search):
    table = np.array([[9, 0, np.inf], [-np.inf] * 3, [9, 0, np.inf], [0, np.nan, 0]], np.float32)
    run = partial(search, Partial(look_up, table), None, max_length=2, eos_id=())
    assert as_lists(run([0, 1, 3], mask=[True, True, False])) == [[2, 2], [], []]
    with pytest.raises(ValueError, match="NaN logits"):
        run([0, 1, 3])


def test_a_beam_scores_a_hypothesis_once_with_its_likeliest_end():
    step = Partial(look_up, np.log(np.array([[0.2, 0.3, 0.5]] * 3, np.float32)))
    found, scores = jaxseq.beam_search(step, None, [0], beam_size=3, max_length=2, eos_id=[2, 0])
    assert as_lists(found) == [[[], [1], [1, 1]]]
    assert_close(scores, np.log([[0.5, 0.15, 0.09]]))


def test_sampling_options_may_be_traced_and_cut_ties():
    def sample(temperature, top_p):
        step, key = Partial(look_up, jnp.tile(jnp.arange(6) // 5 * 1e-3, (6, 1))), jax.random.key(0)
        options = {"temperature": temperature, "top_p": top_p, "top_k": 4}
        return jaxseq.sample_decode(step, None, [0], key=key, max_length=99, **options)

    run = jax.jit(sample)
    for options, kept in [((1.0, 1.0), {5, 0, 1, 2}), ((1.0, 0.4), {5, 0}), ((1e-30, 1.0), {5})]:
        assert set(as_lists(run(*options))[0]) == kept
    for options in [(0.0, 1.0), (np.nan, 1.0), (np.inf, 1.0), (1.0, 0.0), (1.0, 1.5)]:
        assert not run(*options).is_valid()
        with pytest.raises(ValueError, match="must be"):
            sample(*options)


def test_a_beam_moves_long_caches_as_it_moves_plain_arrays():
    keys, values = normal(2, 2, 3, 160, 2, 2)
    cache = jaxseq.KVCache(keys, 3 * values, np.int32([150, 0, 37]))

    def step(state, tokens):
        x = jnp.asarray(TABLE)[tokens][:, None]
        cache, y = jaxseq.step_attention(ATTENTION, jaxseq.KVCache(*state), x)
        return (cache if isinstance(state, jaxseq.KVCache) else tuple(cache)), y[:, 0] @ TABLE.T

    search = partial(jaxseq.beam_search, Partial(step), start_tokens=START, beam_size=4)
    assert_close(search(cache, max_length=6), search(tuple(cache), max_length=6))


@each_search
@pytest.mark.parametrize("wrap", [lambda step: step, Partial], ids=["plain", "pytree"])
def test_searches_under_strict_promotion_and_explicit_axes(search, wrap):
    mesh = jax.make_mesh((2,), ("data",), devices=jax.devices()[:2])
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
        start = jax.device_put(np.uint8([0, 2]), jax.P("data"))
        table = jax.device_put(np.where(np.eye(4, k=1), 0, -np.inf).astype("f"), jax.P("data"))
        step = wrap(
            lambda state, tokens: (state + 1, table.at[tokens].get(out_sharding=jax.P("data")))
        )
        found = search(step, start, start, max_length=4, eos_id=3)
    assert as_lists(found) == [[1, 2], []]


def test_wrong_arguments_are_named():
    search = partial(jaxseq.greedy_decode, STEP, STATE, max_length=1)
    with pytest.raises(ValueError, match="`eos_id` is 3"):
        search(START, eos_id=[0, 3])
    with pytest.raises(ValueError, match="int32"):
        search(START + 2**32)
    with pytest.raises(ValueError, match=r"`mask` must be \[batch=3\]"):
        search(START, mask=[True])


def test_a_bfloat16_step_converts_no_whole_cache():
    params = jax.tree.map(lambda x: x.astype(jnp.bfloat16), ATTENTION)
    cache, x = jaxseq.init_attention_cache(params, 2, 4096), jnp.ones((2, 1, 4), jnp.bfloat16)
    step = jax.jit(jaxseq.step_attention, donate_argnums=1).lower(params, cache, x).compile()
    assert step.memory_analysis().temp_size_in_bytes < cache.keys.nbytes / 2
    assert step(params, cache, x)[1].dtype == jnp.bfloat16
