"""The host-side batcher."""

import jax
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxseq.data import Batcher
from tests.helpers import as_lists

DOCUMENTS = st.lists(st.lists(st.lists(st.integers(0, 9), max_size=4), max_size=3), max_size=20)


@given(documents=DOCUMENTS, shards=st.sampled_from([None, 1, 3]), slots=st.integers(1, 5))
def test_every_example_comes_once_in_fixed_shapes(documents, shards, slots):
    examples = [{"text": text, "label": index} for index, text in enumerate(documents)]
    batches = list(
        Batcher(examples, capacity={"text": (5, 12)}, batch_size=slots, num_shards=shards).epoch(0)
    )
    assert len({str(jax.tree.map(lambda x: (x.shape, x.dtype), batch)) for batch in batches}) <= 1
    if shards:
        batches = [
            jax.tree.map(lambda x, i=i: x[i], batch) for batch in batches for i in range(shards)
        ]
    for data, mask, indices in batches:
        assert data["text"].flat_values.shape == (12,)
        assert as_lists(data["text"]) == [documents[i] if i >= 0 else [] for i in indices]
        assert data["label"][mask].tolist() == indices[indices >= 0].tolist()
    assert sorted(i for batch in batches for i in batch.indices[batch.mask]) == list(
        range(len(documents))
    )


def test_order_follows_the_seed_and_the_epoch():
    def order(seed, epoch):
        return np.concatenate(
            Batcher([[1]] * 20, capacity=9, batch_size=4, seed=seed).plan(epoch)
        ).tolist()

    assert order(None, 3) == list(range(20))
    assert order(1, 0) == order(1, 0)
    assert len({tuple(order(*pair)) for pair in [(1, 0), (1, 1), (2, 0)]}) == 3


def test_batches_are_full_and_shards_are_balanced():
    lengths = np.random.default_rng(0).integers(1, 30, 2000)
    batcher = Batcher([np.ones((n, 2)) for n in lengths], capacity=500, batch_size=99, num_shards=4)
    for batch in list(batcher.epoch(0))[:-1]:
        assert batch.data.lengths.sum(1).min() > 470


@pytest.mark.parametrize(
    ("examples", "capacity", "message"),
    [
        ([[1], [1, 2, 3]], 2, "example 1 has 3 tokens, beyond the capacity of 2"),
        ([{"x": [[1], [2]]}], {"x": (1, 5)}, "example 0 has 2 entries under level 0 of `x`"),
        ([[[1], [2]]], 5, "needs 2 numbers"),
        ([{"x": [1]}, {"y": [1]}], {"x": 5}, "example 1 must have"),
        ([{"x": [1], "y": [1]}, {"x": [1], "y": []}], {"x": 5}, "`y` varies in shape"),
    ],
)
def test_it_names_what_does_not_fit(examples, capacity, message):
    with pytest.raises(ValueError, match=message):
        Batcher(examples, capacity=capacity, batch_size=2)


def test_the_number_of_batches_counts_every_epoch():
    batcher = Batcher([[1] * n for n in range(1, 10)], capacity=10, batch_size=4)
    counts = [len(list(batcher.epoch(epoch))) for epoch in range(8)]
    assert len(set(counts)) > 1 and batcher.num_batches(8) == sum(counts)


def test_batches_carry_the_bound_and_a_longer_example_is_named():
    examples = [{"x": [[1], []]}, {"x": [[1], [2, 3, 4]]}]
    options = {"capacity": {"x": (4, 9)}, "batch_size": 2}
    (batch,) = Batcher(examples, max_length={"x": (2, 5)}, **options).epoch(0)
    assert batch.data["x"].to_padded().shape == (2, 2, 5)
    with pytest.raises(ValueError, match="example 1 has a sequence of `x` of length 3"):
        Batcher(examples, max_length=2, **options)
