"""Sums keep their precision and integers their value, in every operation on a `Ragged`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import NamedSharding, PartitionSpec

import jaxseq
from jaxseq import Ragged, lod, parallel
from tests.helpers import as_lists, assert_close, ragged

LONG = [3, 0, 200_000]


def constant(value, dtype, lengths=LONG):
    return Ragged(jnp.full(sum(lengths), value, dtype), lengths)


def _scatter(x):
    indices = x.with_flat_values(np.zeros(x.capacity, np.uint8))
    return jaxseq.sequence_scatter(jnp.zeros((len(x), 1), x.dtype), indices, x)[-1, 0]


def _gradient(repeat):
    """Repeats one number for each token, so that its gradient is the sum of the last sequence."""

    def total(x):
        pull = jax.vjp(lambda one: repeat(one, x).values, jnp.zeros(1, x.dtype))[1]
        return pull(x.values.at[:3].set(0))[0][0]

    return total


SUMS = {
    "pool": lambda x: jaxseq.sequence_pool(x, "sum")[-1],
    "cumsum": lambda x: jaxseq.sequence_cumsum(x).values[-1],
    "scatter": _scatter,
    "sum": lambda x: x.with_flat_values(x.values.at[:3].set(0)).sum(),
}
GRADIENTS = {
    "expand": _gradient(lambda one, x: jaxseq.sequence_expand(jnp.tile(one, 3), x)),
    "take": _gradient(lambda one, x: Ragged(one, [1]).take(np.zeros(x.capacity, int))),
    "broadcast": _gradient(lambda one, x: x + one[0]),
}


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 3e-6), ("bfloat16", 4e-3)])
@pytest.mark.parametrize("name", SUMS | GRADIENTS)
def test_a_long_sum_does_not_drift(name, dtype, tolerance):
    x = constant(0.1, dtype)
    total = jax.jit((SUMS | GRADIENTS)[name])(x)
    assert total.dtype == dtype
    assert_close(total, float(x.values[0]) * LONG[-1], tolerance)


def test_long_random_sequences_match_float64():
    x = ragged(0, [129, 0, 1, 17_000, 128, 300], 2, spare=200)
    sequences = [np.float64(rows) for rows in x.to_list()]
    assert_close(jaxseq.sequence_pool(x, "sum"), np.stack([s.sum(0) for s in sequences]), 2e-6)
    assert_close(jaxseq.sequence_cumsum(x).to_list(), [s.cumsum(0) for s in sequences], 2e-6)
    weights = jaxseq.sequence_softmax(x).to_list()
    assert_close(weights, [np.exp(s) / np.exp(s).sum(0) for s in sequences], 1e-6)


@pytest.mark.parametrize("name", SUMS)
def test_an_integer_sum_is_exact_or_refused(name):
    assert SUMS[name](constant(2**30, "uint32", [3, 3])) == np.uint32(3 * 2**30)
    with pytest.raises(ValueError, match="does not fit in int32"):
        SUMS[name](constant(2**30, "int32", [3, 3]))
    assert jax.jit(SUMS[name])(constant(-(2**30), "int32", [3, 3])) == -(2**31)


def test_narrow_integers_and_means_do_not_overflow():
    assert jaxseq.sequence_pool(constant(100, "int8", [3]), "sum").tolist() == [300]
    with pytest.raises(ValueError, match="does not fit in int8"):
        _scatter(constant(100, "int8", [3]))
    x = Ragged(np.int32([2**30] * 4 + [2**30 + 1, -(2**30)]), [4, 2])
    assert jaxseq.sequence_pool(x, "mean").tolist() == [2**30, 0.5]
    assert x[:1].mean() == 2**30


HUGE = np.array([[2**40, 1]])


@pytest.mark.parametrize(
    "call",
    [
        lambda: Ragged(HUGE[0], [2]),
        lambda: Ragged.from_list(HUGE.tolist()),
        lambda: Ragged.from_list([[2**63 + 1, 1]]),
        lambda: Ragged.from_list([[2**70]]),
        lambda: Ragged.from_list([[300]], dtype=np.uint8),
        lambda: Ragged.from_offsets(np.ones(2), [0, 2**32 + 2]),
        lambda: jaxseq.from_attention_mask(HUGE, [[1, 1]]),
        lambda: jaxseq.from_packed_rows(HUGE, [[1, 1]], 1),
        lambda: jaxseq.pack_padded_sequence(HUGE, [2], batch_first=True),
        lambda: jaxseq.pad_sequence([np.uint8([1])], batch_first=True, padding_value=-1),
        lambda: jaxseq.sequence_enumerate(constant(1, "uint8", [2]), 2, pad_value=-1),
        lambda: jaxseq.sequence_expand(HUGE, constant(1, "int32", [2])),
        lambda: jaxseq.sequence_slice(constant(1, "int32", [2]), 0, 2**32 + 1),
        lambda: jaxseq.sequence_concat([Ragged.from_list([[0.5]]), Ragged([2**24 + 1], [1])]),
        lambda: jaxseq.sequence_concat([Ragged(np.uint32([2**31]), [1]), Ragged([1], [1])]),
        lambda: jaxseq.data.Batcher([{"x": [1], "id": 2**40}], capacity={"x": 1}, batch_size=1),
        lambda: parallel.replicate(HUGE, parallel.data_mesh()),
        lambda: lod.create_random_int_lodtensor(jax.random.key(0), [[1]], [1], 0, 2**40),
    ],
)
def test_an_integer_that_would_change_is_refused(call):
    with pytest.raises(ValueError, match=r"not fit|cannot hold|at most"):
        call()


def test_integers_of_any_dtype_mean_their_value():
    x = Ragged(np.uint8([44, 0, 255]), [2, 1])
    for erase in (jaxseq.sequence_erase, jax.jit(jaxseq.sequence_erase)):
        assert as_lists(erase(x, np.int32([300, -1, 0]))) == [[44], [255]]
        assert (
            as_lists(erase(x, np.int32([256]))) == as_lists(erase(x, np.int32([]))) == as_lists(x)
        )
    assert as_lists(jaxseq.sequence_erase(Ragged([1, 2], [2]), [2**32 + 1, 2])) == [[1]]
    assert as_lists(jax.jit(Ragged.take)(x, np.uint8([1, 0]))) == [[255], [44, 0]]
    assert as_lists(jaxseq.sequence_truncate(x, 2**40)) == as_lists(x)
    rows = jax.jit(lambda ids: jaxseq.from_packed_rows([[7, 8]], ids, 300))(np.uint8([[1, 200]]))
    assert np.flatnonzero(rows.lengths).tolist() == [0, 199]
    with pytest.raises(TypeError, match="may not fit"):
        jax.jit(lambda fill: x.to_padded(2, fill_value=fill))(-100)


def test_lists_without_a_token_take_the_dtype_that_is_needed():
    empty = Ragged.from_list([[]], capacity=2)
    joined = jaxseq.sequence_concat([empty, Ragged([[2**24 + 1]], [1])])
    assert as_lists(joined) == [[[2**24 + 1]]]
    assert as_lists(jaxseq.sequence_erase(empty, [1])) == [[]]
    assert_close(jaxseq.ctc_loss(Ragged([[0.0, 0.0]], [1]), empty), np.log([2]))


def test_erase_takes_memory_for_tokens_plus_ids():
    x, ids = constant(1, "int32"), np.arange(4000, dtype=np.int32)
    memory = jax.jit(jaxseq.sequence_erase).lower(x, ids).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 20 * x.values.nbytes


def _everything(x, ids):
    pooled = [jaxseq.sequence_pool(x, mode) for mode in ("sum", "sqrt", "max", "last")]
    packed = jaxseq.pack_padded_sequence(x.to_padded(), x.lengths, batch_first=True)
    return (
        (2 * x + x / 3 - x**2).mean(),
        (ids + 1).sum(),
        jaxseq.sequence_expand(pooled[0], x),
        jaxseq.sequence_expand(x, ids, capacity=20),
        jaxseq.sequence_softmax(jaxseq.sequence_cumsum(jaxseq.sequence_reverse(x))),
        jaxseq.sequence_concat([jaxseq.sequence_slice(x, 1, 1), jaxseq.sequence_truncate(x, 1)]),
        jaxseq.sequence_filter(x, ids > 0).with_capacity(9).take(ids.lengths - 3),
        jaxseq.sequence_enumerate(jaxseq.sequence_erase(ids, [1]), 2).with_max_length(4),
        jaxseq.sequence_scatter(jnp.zeros((2, 3, 2)), ids, x),
        jaxseq.sequence_reshape(x, 1),
        jaxseq.pad_packed_sequence(packed, batch_first=True),
        jaxseq.from_attention_mask(x.to_padded(), jaxseq.sequence_mask(x.lengths, 3)),
        jaxseq.from_packed_rows(x.to_padded(), (ids * 0 + 1).to_padded(3), 2),
        Ragged.from_segment_ids(x.values, x.segment_ids, 2, capacity=6),
        Ragged.from_offsets(x.values, x.offsets, capacity=6),
        pooled,
    )


def test_operations_run_under_strict_promotion_and_explicit_axes():
    batches = ragged(0, [2, 3], 2, spare=1).with_max_length(3), Ragged([0, 1, 2, 2, 1], [2, 3])
    expected = jax.jit(_everything)(*batches)
    with jax.numpy_dtype_promotion("strict"):
        jax.eval_shape(_everything, *batches)
        jax.eval_shape(lambda: _everything(*batches))
    mesh = jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh):
        x = jax.device_put(batches[0], NamedSharding(mesh, PartitionSpec("data")))
        jax.eval_shape(lambda: _everything(x, batches[1]))
        results = jax.jit(_everything)(x, batches[1])
    assert_close(*jax.tree.map(np.nan_to_num, (results, expected)))


def test_long_sums_compose_with_vmap_and_shard_map():
    lengths = np.int32([[300, 2], [5, 5], [0, 0], [1, 299]])
    values = np.ones((4, 302), np.float32)

    def total(values, lengths):
        return (jaxseq.sequence_pool(Ragged(values, lengths, capacity=302), "sum") ** 2).sum()

    mesh, split = parallel.data_mesh(), PartitionSpec("data")
    run = jax.shard_map(jax.vmap(jax.grad(total)), mesh=mesh, in_specs=split, out_specs=split)
    assert_close(jax.jit(run)(values, lengths).sum(1), 2 * (lengths**2).sum(1))
