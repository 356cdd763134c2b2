"""Every sequence operation against a loop over lists, at depths 1 to 3."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq
from jaxseq import Ragged
from tests.helpers import as_lists, assert_close, normal

BATCH, ROOM = 3, {1: (12,), 2: (9, 36), 3: (9, 27, 108)}
KERNEL, BIAS = normal(0, 4, 2, 3), normal(1, 3)
POOLS = {
    "sum": lambda x: x.sum(0),
    "mean": lambda x: x.mean(0),
    "sqrt": lambda x: x.sum(0) / np.sqrt(len(x)),
    "max": lambda x: x.max(0),
    "min": lambda x: x.min(0),
    "first": lambda x: x[0],
    "last": lambda x: x[-1],
}


def structures(depth):
    """Nested lists whose leaves are the lengths of sequences."""
    entries = st.integers(0, 4)
    for _ in range(depth - 1):
        entries = st.lists(entries, max_size=3)
    return st.lists(entries, min_size=BATCH, max_size=BATCH)


def ids(x):
    return (abs(x[:, 0]) * 3).astype(np.int32) % 4


def convolve(x, start):
    padded = np.pad(x, [(4, 4), (0, 0)])
    windows = [padded[4 + at + start :][:4] for at in range(len(x))]
    return np.array([np.einsum("wi,wio->o", window, KERNEL) + BIAS for window in windows]).reshape(
        len(x), 3
    )


def as_ids(x):
    return x.with_flat_values(ids(x.flat_values))


def sliced(x):
    return jaxseq.sequence_slice(x, x.innermost.lengths // 3, x.innermost.lengths // 2)


def scattered(x):
    added = jaxseq.sequence_scatter(jnp.ones((len(x.innermost), 4, 2)), as_ids(x), x)
    return jaxseq.sequence_pool(x, "sum").with_flat_values(added) if x.depth > 1 else added


# Ours on a batch, and the same on one sequence.
OPERATIONS = {
    **{
        f"pool {mode}": (
            functools.partial(jaxseq.sequence_pool, mode=mode),
            lambda x, fn=fn: fn(x) if len(x) else np.zeros(2),
        )
        for mode, fn in POOLS.items()
    },
    "softmax": (jaxseq.sequence_softmax, lambda x: np.exp(x) / np.exp(x).sum(0)),
    "cumsum": (jaxseq.sequence_cumsum, lambda x: x.cumsum(0)),
    "filter": (lambda x: jaxseq.sequence_filter(x, as_ids(x) > 1), lambda x: x[ids(x) > 1]),
    "truncate": (lambda x: jaxseq.sequence_truncate(x, 2), lambda x: x[:2]),
    "reverse": (jaxseq.sequence_reverse, lambda x: x[::-1]),
    "concat": (
        lambda x: jaxseq.sequence_concat([sliced(x), x]),
        lambda x: np.r_[x[len(x) // 3 :][: len(x) // 2], x],
    ),
    "slice": (sliced, lambda x: x[len(x) // 3 :][: len(x) // 2]),
    "conv": (lambda x: jaxseq.sequence_conv(x, KERNEL, BIAS), lambda x: convolve(x, -2)),
    "causal conv": (
        lambda x: jaxseq.sequence_conv(x, KERNEL, BIAS, padding_start=-3),
        lambda x: convolve(x, -3),
    ),
    "reshape": (lambda x: jaxseq.sequence_reshape(x, 1), lambda x: x.reshape(x.size, 1)),
    "erase": (
        lambda x: jaxseq.sequence_erase(as_ids(x), [1, 3]),
        lambda x: ids(x)[ids(x) % 2 == 0],
    ),
    "enumerate": (
        lambda x: jaxseq.sequence_enumerate(as_ids(x), 3, pad_value=9),
        lambda x: np.array([[*ids(x)[at:], 9, 9][:3] for at in range(len(x))]).reshape(len(x), 3),
    ),
    "expand": (
        lambda x: jaxseq.sequence_expand(jax.tree.leaves(jaxseq.sequence_pool(x, "sum"))[0], x),
        lambda x: x * 0 + x.sum(0),
    ),
    "scatter": (scattered, lambda x: 1 + np.eye(4)[ids(x)].T @ x),
}
JITTED = {name: jax.jit(ours) for name, (ours, _) in OPERATIONS.items()}


def sample(structure, depth):
    rng = np.random.default_rng(0)
    sequences = jax.tree.map(lambda length: rng.standard_normal((length, 2), np.float32), structure)
    x = Ragged.from_list(sequences, capacity=ROOM[depth])
    values = np.full((ROOM[depth][-1], 2), np.nan, np.float32)
    values[: sum(jax.tree.leaves(structure))] = np.concatenate(
        [values[:0], *jax.tree.leaves(sequences)]
    )
    return sequences, x.with_flat_values(values)


@pytest.mark.parametrize("depth", ROOM)
@pytest.mark.parametrize("name", OPERATIONS)
@given(data=st.data())
def test_it_matches_a_loop_over_lists(name, depth, data):
    sequences, x = sample(data.draw(structures(depth)), depth)
    y, expected = JITTED[name](x), jax.tree.map(OPERATIONS[name][1], sequences)
    if isinstance(y, Ragged) and y.depth == depth:
        assert jax.tree.structure(y.to_list()) == jax.tree.structure(expected)
        assert_close(y.to_list(), expected)
    else:  # One result for each sequence.
        rows = jax.tree.map(list, y.to_list()) if depth > 1 else list(y)
        assert jax.tree.structure(rows) == jax.tree.structure(expected)
        assert_close(rows, expected)


@pytest.mark.parametrize("name", OPERATIONS)
def test_concrete_lengths_give_the_same(name):
    _, x = sample([[3, 0], [], [4, 1, 2]], 2)
    with np.errstate(invalid="ignore"):
        assert_close(OPERATIONS[name][0](x), JITTED[name](x))


@given(counts=st.lists(st.integers(0, 3), min_size=3, max_size=3))
def test_expand_repeats_sequences(counts):
    sequences = [[1, 2], [], [3]]
    x = Ragged.from_list(sequences)
    y = Ragged(Ragged(np.zeros(0), [0] * sum(counts)), counts, capacity=9)
    expected = [
        sequence for sequence, count in zip(sequences, counts, strict=True) for _ in range(count)
    ]
    expected += [[]] * (9 - sum(counts))
    assert (
        as_lists(expand_sequences(x, y)) == as_lists(expand_sequences.__wrapped__(x, y)) == expected
    )


@jax.jit
def expand_sequences(x, y):
    return jaxseq.sequence_expand(x, y, ref_level=0, capacity=9)


@given(lengths=st.lists(st.integers(0, 4), max_size=3))
def test_mask(lengths):
    assert jaxseq.sequence_mask(lengths, 4).tolist() == [
        [at < n for at in range(4)] for n in lengths
    ]


def test_reshape_can_widen():
    x = Ragged(np.arange(7).reshape(7, 1), [2, 0, 4], capacity=7)
    assert as_lists(jaxseq.sequence_reshape(x, 2)) == [[[0, 1]], [], [[2, 3], [4, 5]]]


def test_pools_keep_precision_and_share_ties():
    ones = Ragged(jnp.ones(1000, jnp.bfloat16), [1000])
    assert jaxseq.sequence_pool(ones, "sum").tolist() == [1000]
    assert jaxseq.sequence_pool(Ragged(np.full(3, 100, np.int8), [3]), "mean").tolist() == [100]
    gradient = jax.grad(lambda x: jaxseq.sequence_pool(Ragged(x, [3]), "max").sum())
    assert gradient(jnp.array([2.0, 1.0, 2.0])).tolist() == [0.5, 0, 0.5]


PAIRS = Ragged(np.ones((3, 1), "f"), [2, 1])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxseq.sequence_slice(PAIRS, [1, 1], 1), "1 slices reach beyond"),
        (lambda: jaxseq.sequence_slice(PAIRS, [0], 1), "`offsets` must be"),
        (lambda: jaxseq.sequence_reshape(PAIRS, 2), "1 sequences do not divide"),
        (lambda: jaxseq.sequence_pool(PAIRS, "avg"), "must be one of"),
        (lambda: jaxseq.sequence_pool(PAIRS.values, "sum"), "must be of type Ragged"),
        (lambda: jaxseq.sequence_concat([PAIRS, PAIRS[:1]]), r"`batches\[1\].lengths` must be"),
        (lambda: jaxseq.sequence_expand(np.ones(1), PAIRS), "`x` must be"),
        (lambda: jaxseq.sequence_mask([3], 2), "at most 2"),
        (
            lambda: jaxseq.sequence_scatter(np.ones((2, 3, 1), "f"), as_ids(PAIRS), PAIRS),
            "from 0 to 2",
        ),
    ],
)
def test_they_name_what_is_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()
