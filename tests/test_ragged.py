"""`Ragged`, its conversions, Paddle's names and the bridges."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import Ragged, lod
from tests.helpers import as_lists, assert_close

pytestmark = pytest.mark.quick

LISTS = [[1, 2], [], [3, 4, 5]]
PADDED = np.array([[1, 2, 0], [0, 0, 0], [3, 4, 5]])
LENGTHS = [2, 0, 3]
NESTED, LEVELS = [[[0], [1, 2]], [], [[3], [], [4, 5, 6]]], [[2, 0, 3], [1, 2, 1, 0, 3]]
VALUES = np.arange(1, 6)


@pytest.mark.parametrize(
    ("build", "structure"),
    [
        (lambda n: Ragged(VALUES, n), LENGTHS),
        (lambda n: Ragged(VALUES, n, capacity=9), LENGTHS),
        (lambda n: Ragged.from_padded(PADDED, n), LENGTHS),
        (lambda mask: Ragged.from_mask(PADDED, mask), PADDED > 0),
        (lambda offsets: Ragged.from_offsets(VALUES, offsets), [0, 2, 2, 5]),
        (lambda ids: Ragged.from_segment_ids(VALUES, ids, 3), [0, 0, 2, 2, 2]),
    ],
)
def test_constructors_agree_on_every_kind_of_lengths(build, structure):
    for kind in (lambda x: x, tuple, np.array, jnp.array):
        for fn in (build, jax.jit(build)):
            x = fn(kind(structure))
            assert as_lists(x) == LISTS
            assert x.to_padded(3).tolist() == PADDED.tolist()
            assert x.offsets.tolist() == [0, 2, 2, 5]


@pytest.mark.parametrize(
    ("lengths", "message"),
    [
        ([2, 2], "sum to 4, but there are 5 rows"),
        ([6, -1], "must not be negative, got -1"),
        ([2.5, 2.5], "must be integer"),
        ([[2, 3]], r"must be \[batch\]"),
        ([2**32 + 2, 3], "must be at most"),
    ],
)
def test_concrete_bad_lengths_raise(lengths, message):
    with pytest.raises((ValueError, TypeError), match=message):
        Ragged(VALUES, lengths)


@pytest.mark.parametrize("lengths", [[2, 2], [6, -1], [2**31 - 1, 2**31 - 1, 7]])
def test_traced_bad_lengths_reach_embedded_ids(lengths):
    def loss(table, lengths):
        return jaxseq.sequence_pool(Ragged(VALUES, lengths).map(table.__getitem__), "sum").sum()

    value, gradient = jax.jit(jax.value_and_grad(loss))(jnp.ones((6, 2)), jnp.array(lengths))
    assert np.isnan(value) and np.isnan(gradient[1:]).all()


def test_nesting_both_ways():
    x = Ragged.from_nested_lengths(np.arange(7), LEVELS)
    assert as_lists(x) == NESTED
    assert [x.offsets.tolist(), x.values.offsets.tolist()] == [[0, 2, 2, 5], [0, 1, 3, 4, 4, 7]]
    roomy = Ragged.from_list(NESTED, capacity=(8, 12))
    assert (roomy.capacity, roomy.flat_values.shape, as_lists(roomy)) == (8, (12,), NESTED)
    padded = roomy.to_padded((3, 4), fill_value=-1)
    assert padded[2].tolist() == [[3, -1, -1, -1], [-1] * 4, [4, 5, 6, -1]]
    assert as_lists(jax.jit(Ragged.from_nested_padded)(padded, roomy.nested_lengths)) == NESTED
    with pytest.raises(ValueError, match="`level 0` sum to 4, but there are 5 sequences"):
        Ragged.from_nested_lengths(np.arange(7), [[2, 2], LEVELS[1]])


def test_indexing_and_repr():
    x = Ragged.from_list(NESTED, capacity=(8, 12))
    assert (len(x), x[2][-1].tolist(), [len(document) for document in x]) == (
        3,
        [4, 5, 6],
        [2, 0, 3],
    )
    assert as_lists(x[::-1]) == NESTED[::-1]
    assert as_lists(x[[2, 2, 1]]) == [NESTED[2], NESTED[2], []]
    assert as_lists(jax.jit(Ragged.take)(x, jnp.array([-1, 0]))) == [NESTED[2], NESTED[0]]
    assert repr(x).startswith(f"Ragged({NESTED}")
    with pytest.raises(IndexError):
        x[3]


def test_padding_never_truncates():
    x = Ragged(VALUES * 1.0, LENGTHS)
    with pytest.raises(ValueError, match="at most 2, got 3"):
        x.to_padded(2)
    assert np.isnan(jax.jit(lambda x: x.to_padded(2))(x)).all()


def test_from_list_compiles_nothing_and_limits_nesting():
    x = Ragged.from_list([np.ones((2, 3)), [], np.ones((1, 3))], capacity=5)
    assert all(isinstance(leaf, np.ndarray) for leaf in jax.tree.leaves(x))
    endless = []
    endless.append(endless)
    with pytest.raises(ValueError, match="at most 32 levels"):
        Ragged.from_list(endless)


def test_paddle_names():
    for data in (np.arange(7)[:, None], NESTED, Ragged(np.arange(7)[:, None], [7], capacity=9)):
        x = lod.create_lod_tensor(data, LEVELS)
        assert (lod.recursive_sequence_lengths(x), x.flat_values[:7, 0].tolist()) == (
            LEVELS,
            list(range(7)),
        )
    assert lod.recursive_sequence_lengths(lod.set_recursive_sequence_lengths(x, [[3, 4]])) == [
        [3, 4]
    ]
    with pytest.raises(ValueError, match="level 0 sums to 8, but there are 7 rows"):
        lod.set_recursive_sequence_lengths(x, [[4, 4]])
    with pytest.raises(ValueError, match="the lists have lengths"):
        lod.create_lod_tensor(LISTS, [[3, 0, 2]])
    drawn = lod.create_random_int_lodtensor(jax.random.key(0), [[40, 0]], [2], 3, 4)
    assert (drawn.values.shape, np.unique(drawn.values).tolist()) == ((40, 2), [3, 4])
    assert lod.offsets_to_lengths(lod.lengths_to_offsets(LENGTHS)).tolist() == LENGTHS


@pytest.mark.parametrize(
    ("levels", "valid"),
    [(LEVELS, True), ([[2, 2], LEVELS[1]], False), ([[2], [8, -1]], False), ([[6]], False)],
)
def test_validity_of_concrete_and_traced_lengths(levels, valid):
    check = lod.has_valid_recursive_sequence_lengths
    assert check(np.arange(7), levels) is valid
    assert check(Ragged(np.arange(7), [7], capacity=9), levels) is valid
    assert jax.jit(check)(np.arange(7), list(map(jnp.array, levels))) == valid


def test_arrow():
    pyarrow = pytest.importorskip("pyarrow")
    assert as_lists(jaxseq.from_arrow(pyarrow.array(NESTED)[1:])) == NESTED[1:]
    assert as_lists(jaxseq.from_arrow(pyarrow.chunked_array([LISTS, LISTS])[2:4], capacity=9)) == [
        LISTS[2],
        LISTS[0],
    ]
    frames = pyarrow.array(
        [[[1, 2]], [], [[3, 4], [5, 6]]], pyarrow.large_list(pyarrow.list_(pyarrow.float32(), 2))
    )
    assert_close(jaxseq.from_arrow(frames[1:]), Ragged(np.array([[3, 4], [5, 6]]), [0, 2]))
    for empty in ([], [[], []], [[[]], []]):
        assert as_lists(jaxseq.from_arrow(pyarrow.array(empty))) == empty
    coded = pyarrow.ListArray.from_arrays([0, 2, 3], pyarrow.array([7, 8, 7]).dictionary_encode())
    assert as_lists(jaxseq.from_arrow(coded)) == [[7, 8], [7]]
    with pytest.raises(ValueError, match="does not fit"):
        jaxseq.from_arrow(pyarrow.array([[2**40]]))
    with pytest.raises(ValueError, match="level 1 has 1 nulls"):
        jaxseq.from_arrow(pyarrow.array([[1, None]]))


def test_packed_rows_and_attention_masks():
    ids = np.array([[1, 3, 0], [0, 0, 0], [1, 1, 2]])
    mask = np.array([[0, 1, 1], [0, 0, 0], [1, 1, 0]])
    expected = [[1], [], [2], [], [], [], [3, 4], [5], []]
    for wrap in (lambda fn, **_: fn, jax.jit):
        assert as_lists(wrap(jaxseq.from_packed_rows, static_argnums=2)(PADDED, ids, 3)) == expected
        assert as_lists(wrap(jaxseq.from_attention_mask)(PADDED, mask)) == [[2, 0], [], [3, 4]]
    with pytest.raises(ValueError, match="must rise"):
        jaxseq.from_packed_rows(PADDED, ids[:, ::-1], 3)
    with pytest.raises(TypeError, match="must be integer"):
        jaxseq.from_attention_mask(PADDED, mask * 1.0)


@pytest.mark.parametrize("batch", [5, 300])
def test_rows_know_their_sequence_in_small_and_large_batches(batch):
    lengths = np.random.default_rng(0).integers(0, 4, (2, batch), np.int32)

    def index(lengths):
        x = Ragged(jnp.zeros(3 * batch), lengths, capacity=3 * batch)
        return x.segment_ids, x.positions

    for n, ids, positions in zip(lengths, *jax.jit(jax.vmap(index))(lengths), strict=True):
        spare = 3 * batch - n.sum()
        assert ids.tolist() == np.repeat(np.arange(batch + 1), [*n, spare]).tolist()
        assert positions.tolist() == [i for length in n for i in range(length)] + [0] * spare
