"""A `Ragged` as an array of tokens: operators, `map`, capacities and bounds."""

import operator

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseq
from jaxseq import LengthError, Ragged
from tests.helpers import as_lists, assert_close, assert_zero, normal, ragged

pytestmark = pytest.mark.quick

LENGTHS = [2, 0, 3]
NESTED = [[[0], [1, 2]], [], [[3], [], [4, 5, 6]]]


def formulas(x, y, bias, kernel):
    positive = abs(x) + 0.5
    return [
        2 * x + y - bias,
        1 - x / y,
        bias / positive**bias + positive**0.5 - x**2,
        -x @ kernel,
        ((x > 0) & ~(y >= bias) | (x == y)).astype("float32"),
    ]


def test_operators_and_their_gradients_see_real_tokens_only():
    x, y = ragged(0, LENGTHS, 3, spare=3), ragged(1, LENGTHS, 3, spare=1)
    weights = normal(2, 3), normal(3, 3, 2)

    def loss(xs, ys, *weights, wrap=True):
        pair = (x.with_flat_values(xs), y.with_flat_values(ys)) if wrap else (xs[:5], ys[:5])
        results = formulas(*pair, *weights)
        return sum(z.sum() + z.mean() for z in results), results

    run = jax.value_and_grad(loss, (0, 1, 2, 3), has_aux=True)
    (value, results), gradients = jax.jit(run)(x.values, y.values, *weights)
    with jax.numpy_rank_promotion("allow"):
        plain = jax.jit(lambda *args: run(*args, wrap=False))
        (expected, rows), expected_gradients = plain(x.values, y.values, *weights)
    assert_close((value, gradients), (expected, expected_gradients))
    assert_close([z.values[:5] for z in results], rows)
    assert_zero([z.values[5:] for z in results])
    assert {z.capacity for z in results} == {8}


def test_tokens_broadcast_against_tokens_and_never_against_rows():
    scalars, vectors = ragged(0, [2, 1]), ragged(1, [2, 1], 3)
    assert_close((scalars * vectors).values, scalars.values[:, None] * vectors.values)
    assert_close((vectors @ vectors).values, (vectors.values**2).sum(1))
    with pytest.raises(ValueError, match="does not broadcast to one token's shape"):
        scalars + np.ones(3)
    with pytest.raises(ValueError, match="needs tokens with features"):
        scalars @ np.ones(3)
    with pytest.raises(TypeError, match="ambiguous"):
        bool(scalars)


def test_arrays_and_parameters_on_the_left_defer():
    x, row, matrix = ragged(1, [2, 1], 3), normal(0, 3), normal(1, 2, 3)
    for left in (row, jnp.asarray(row), nnx.Param(jnp.asarray(row))):
        assert_close((left - x).values, row - x.values)
    assert_close((x - nnx.Param(jnp.asarray(row))).values, x.values - row)
    assert_close((matrix @ x).values, x.values @ matrix.T)


def test_different_lengths_are_bad_lengths():
    x, y = ragged(0, [2, 1]), ragged(1, [1, 2])
    for fn in (operator.add, operator.lt, lambda x, y: x.map(jnp.add, y)):
        with pytest.raises(LengthError, match="same lengths"):
            fn(x, y)
        assert np.isnan(jax.jit(lambda x, y, fn=fn: fn(x, y).mean())(x, y))


def test_python_integers_mean_their_value():
    x = Ragged(np.uint8([44, 156]), [2])
    assert as_lists((x == 300) | (x == -100)) == [[False, False]]
    assert (x + 1).dtype == np.uint8
    with pytest.raises(ValueError, match="uint8 cannot hold"):
        x + 300


def test_map_takes_several_inputs_and_gives_a_pytree():
    x, y = Ragged.from_list(NESTED, capacity=(6, 9)), Ragged.from_list(NESTED, max_length=3)

    def run(x, y):
        return x.map(lambda a, b, places: {"sum": a + b, "places": places}, y, x.positions)

    for results in (run(x, y), jax.jit(run)(x, y)):
        assert as_lists(results["sum"]) == [[[0], [2, 4]], [], [[6], [], [8, 10, 12]]]
        assert as_lists(results["places"]) == [[[0], [0, 1]], [], [[0], [], [0, 1, 2]]]
    with pytest.raises(ValueError, match=r"must be \[rows=9"):
        x.map(jnp.add, np.ones(7))


def test_a_batch_without_tokens_has_a_mean_of_zero():
    x = ragged(0, [0, 0], 2, spare=3)
    assert_zero(jax.jit(jax.value_and_grad(lambda scale: (x / scale).mean()))(0.0))


def test_with_capacity_keeps_the_sequences():
    x = Ragged.from_list(NESTED, capacity=(6, 9), max_length=(3, 4))
    for y in (x.with_capacity((5, 7)), jax.jit(lambda x: x.with_capacity((8, 12)))(x)):
        assert (as_lists(y), y.to_padded().shape) == (NESTED, (3, 3, 4))
    assert (y.capacity, y.flat_values.shape) == (8, (12,))
    with pytest.raises(LengthError, match="beyond the capacity of 6"):
        x.with_capacity(6)
    assert not jax.jit(lambda x: x.with_capacity(6).is_valid())(x)


def test_a_sequence_beyond_the_bound_is_a_bad_length():
    x = ragged(0, LENGTHS)
    with pytest.raises(LengthError, match="at most 2, got 3"):
        x.with_max_length(2)
    with pytest.raises(ValueError, match="has no `max_length`"):
        x.to_padded()
    assert np.isnan(jax.jit(lambda x: x.with_max_length(2).sum())(x))
    rebuilt = jax.tree.structure(x.with_max_length(3)).unflatten([x.values, np.int32([5, 0, 0])])
    assert np.isnan(rebuilt.sum()) and not rebuilt.is_valid()


def test_each_operation_derives_its_bound():
    def bounds(padded, lengths):
        x = Ragged.from_padded(padded, lengths)
        lstm = jaxseq.init_lstm(jax.random.key(0), 2, 2)
        return {
            4: [x + 1, x.map(jnp.sin), x[::-1], jaxseq.apply_recurrent(lstm, x)[0]],
            1: [jaxseq.sequence_truncate(x, 1), jaxseq.sequence_slice(x, 0, 1)],
            8: [jaxseq.sequence_concat([x, x]), jaxseq.sequence_reshape(x, 1)],
            0: [Ragged.from_padded(padded, lengths, capacity=12), x.with_max_length(None)],
        }

    for bound, results in jax.eval_shape(bounds, normal(0, 3, 4, 2), np.array(LENGTHS)).items():
        assert {x.max_length for x in results} == {bound or None}
