"""The shapes of batches follow the tokens, and are few."""

import random

import numpy as np
import pytest

from jaxseq.train.batches import Batches, Shapes
from tests.helpers import as_lists

pytestmark = pytest.mark.quick


def documents(count, rng):
    return [
        [np.arange(rng.randrange(12)) for _ in range(rng.randrange(1, 4))] for _ in range(count)
    ]


def all_batches(rows, **options):
    batches = Batches([{"ids": row} for row in rows], {"ids": 2}, 32, **options)
    return [batches.gather(indices) for indices in batches.plan(0)]


@pytest.mark.parametrize("num_shards", [None, 2])
@pytest.mark.parametrize("long", [[10_000], [2_000, 10_000], [3_000] * 3])
def test_long_examples_do_not_widen_the_other_batches(long, num_shards):
    short = documents(6000, random.Random(0))
    options = {"epochs": 5, "seed": 0, "num_shards": num_shards}
    usual, mixed = (
        [x.data["ids"].flat_values.size for x in all_batches(rows, **options)]
        for rows in (short, short + [[np.arange(length)] for length in long])
    )
    assert (len(set(usual)), len(set(mixed)) <= 4) == (1, True)
    assert sum(mixed) < 1.4 * (sum(usual) + sum(long) * (num_shards or 1))


def test_smaller_batches_hold_the_same_examples():
    rows = documents(500, random.Random(0))
    rows.insert(100, [np.arange(9000)])
    batches = all_batches(rows, shapes=Shapes(least=32))
    assert len({x.data["ids"].flat_values.size for x in batches}) > 1
    held = [row for x in batches for row in as_lists(x.data["ids"])[: x.mask.sum()]]
    assert held == [[sentence.tolist() for sentence in row] for row in rows]


def test_a_long_stream_compiles_few_shapes():
    shapes, rng, chosen = Shapes(least=32), random.Random(0), set()
    for _ in range(300):
        sizes = np.array([[1, rng.randrange(60)] for _ in range(rng.randrange(1, 129))])
        shape = shapes.choose(sizes, len(sizes))
        assert (shape >= sizes.max(0)).all()
        chosen.add(tuple(shape))
    assert len(chosen) < 10
