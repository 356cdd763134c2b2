"""The CRF against enumeration of all paths."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import CRFParams, Ragged
from tests.helpers import as_lists, assert_close, normal, ragged

TAGS = [[2, 1, 1, 0], [], [1], [0, 0, 2]]


def all_paths(params, emissions):
    paths = np.array(list(itertools.product(range(3), repeat=len(emissions))))
    scores = emissions[np.arange(len(emissions))[None], paths].sum(1) + params.start[paths[:, 0]]
    return paths.tolist(), scores + params.transitions[paths[:, :-1], paths[:, 1:]].sum(
        1
    ) + params.end[paths[:, -1]]


@pytest.mark.quick
@pytest.mark.parametrize("scale", [1.0, 200.0])
@pytest.mark.parametrize("forbid", [False, True])
def test_likelihood_gradients_and_best_paths(scale, forbid):
    params = CRFParams(scale * normal(1, 3, 3), normal(2, 3), normal(3, 3))
    if forbid:
        params.transitions[[0, 2], [1, 2]] = -np.inf
    x = ragged(0, list(map(len, TAGS)), 3, spare=2)
    filled = [(index, slice(*x.offsets[index : index + 2])) for index in (0, 2, 3)]

    def enumerated(params, values):
        scored = [(TAGS[index], *all_paths(params, values[rows])) for index, rows in filled]
        return sum(jax.nn.log_softmax(scores)[paths.index(tags)] for tags, paths, scores in scored)

    def ours(params, values):
        return jaxseq.crf_log_likelihood(
            params, x.with_flat_values(values), Ragged.from_list(TAGS, capacity=10)
        ).sum()

    assert_close(
        *(
            jax.jit(jax.value_and_grad(fn, (0, 1)))(params, scale * x.values)
            for fn in (ours, enumerated)
        ),
        1e-4,
    )
    best, best_scores = jaxseq.crf_decode(params, x.with_flat_values(scale * x.values))
    for index, rows in filled:
        paths, scores = all_paths(params, scale * x.values[rows])
        assert as_lists(best)[index] == paths[scores.argmax()]
        assert_close(best_scores[index], scores.max())


def test_tags_out_of_range_raise_or_give_nan():
    args = jaxseq.init_crf(3), jnp.zeros((1, 2, 3)), jnp.array([[0, 3]])
    with pytest.raises(ValueError, match="`tags` must lie from 0 to 2"):
        jaxseq.crf_log_likelihood(*args)
    assert np.isnan(jax.jit(jaxseq.crf_log_likelihood)(*args)).all()
    assert_close(jaxseq.crf_log_likelihood(*args, [1]), np.log([1 / 3]))


def test_narrow_tags_in_another_capacity():
    x, tags = ragged(0, [2, 1], 300, spare=3), Ragged(np.uint8([255, 3, 100]), [2, 1])
    params = CRFParams(normal(1, 300, 300), normal(2, 300), normal(3, 300))
    wide = Ragged(tags.values.astype(np.int32), [2, 1], capacity=6)
    assert_close(*(jaxseq.crf_log_likelihood(params, x, y) for y in (tags, wide)))


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("bfloat16", 1e-2)])
def test_a_long_sequence_keeps_its_precision(dtype, tolerance):
    """With no preferences and equal emissions, every tag and transition is equally likely."""
    size = 30_000

    def mean(params):
        emissions = jnp.full((1, size, 3), 4096, dtype)
        return jaxseq.crf_log_likelihood(params, emissions, jnp.zeros((1, size), int))[0] / size

    value, gradient = jax.jit(jax.value_and_grad(mean))(jaxseq.init_crf(3, param_dtype=dtype))
    assert_close(value, -np.log(3), 1e-5)
    assert_close(gradient.transitions, (np.diag([1, 0, 0]) - 1 / 9) * (1 - 1 / size), tolerance)


def test_emissions_that_are_not_finite():
    x = np.zeros((4, 2, 3), "f") + np.float32([0, 1, 0])[None, None]
    x[0, 0, 2], x[1, 1], x[2, 1, 2] = np.inf, -np.inf, np.nan
    tags, scores = jaxseq.crf_decode(jaxseq.init_crf(3), x)
    assert tags.tolist() == [[2, 1], [-1, -1], [-1, -1], [1, 1]]
    np.testing.assert_array_equal(scores, [np.inf, -np.inf, np.nan, 2])
