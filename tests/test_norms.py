"""Batch and group norms against Flax on the real tokens."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jaxseq
from jaxseq import Ragged, parallel
from tests.helpers import assert_close, normal, ragged, score

LENGTHS = [4, 0, 1, 300]
RANDOM = {"scale_init": nnx.initializers.normal(1), "bias_init": nnx.initializers.normal(1)}


def test_batch_norm_equals_flax_on_the_real_tokens():
    x = ragged(0, LENGTHS, 3, spare=4)
    ours, theirs = (
        kind.BatchNorm(3, momentum=0.6, **RANDOM, rngs=nnx.Rngs(0)) for kind in (jaxseq.nn, nnx)
    )

    differentiate = nnx.value_and_grad(argnums=(0, 1))

    @nnx.jit
    def run(ours, theirs, values):
        def mine(norm, values):
            return score(norm(x.with_flat_values(values)))

        gradients = differentiate(mine)(ours, values)
        return gradients, differentiate(lambda f, v: score(f(v[:-4])))(theirs, values)

    for _ in ("training", "evaluating"):
        assert_close(*run(ours, theirs, x.values), 1e-4)
        assert_close(nnx.state(ours), nnx.state(theirs))
        ours.eval(), theirs.eval()


def test_linen_batch_norm_updates_its_statistics_unless_the_batch_is_empty():
    x, options = ragged(0, LENGTHS, 3, spare=4), {"use_running_average": False, **RANDOM}
    ours, theirs = jaxseq.linen.BatchNorm(**options), linen.BatchNorm(**options)
    variables = theirs.init(jax.random.key(0), x.values[:-4])
    assert_close(ours.init(jax.random.key(0), x), variables)
    y, updated = ours.apply(variables, x, mutable="batch_stats")
    assert_close(
        (y.values[:-4], updated), theirs.apply(variables, x.values[:-4], mutable="batch_stats")
    )
    empty = Ragged(x.values, [0] * 4, capacity=x.capacity)
    assert_close(
        ours.apply(variables, empty, mutable="batch_stats")[1], variables["batch_stats"], 0
    )


def test_batch_norm_gives_every_token_of_every_shard_the_same_weight():
    mesh = parallel.data_mesh()
    sequences = [normal(n, n, 3) + n for n in (9, 2, 4)]  # One of four shards stays empty.
    batcher = jaxseq.data.Batcher(sequences, capacity=16, batch_size=3, num_shards=mesh.size)
    stats = jaxseq.BatchStats(jnp.zeros(3), jnp.ones(3))

    def loss(shift, x):
        new, y = jaxseq.apply_batch_norm(stats, (x + shift) ** 2, use_running_average=False)
        return (score(y), x.lengths.sum()), new

    def whole(shift):
        (total, count), new = loss(shift, Ragged.from_list(sequences))
        return total / count, new

    (batch,), shift = batcher.epoch(0), normal(0, 3)
    sharded = parallel.mean_over_shards(loss, mesh, has_aux=True)
    assert_close(
        jax.jit(jax.value_and_grad(sharded, has_aux=True))(shift, parallel.shard(batch.data, mesh)),
        jax.jit(jax.value_and_grad(whole, has_aux=True))(shift),
    )


def test_group_norm_equals_flax_on_each_sequence_alone():
    x = ragged(0, LENGTHS, 6, spare=4)
    ours, theirs = (kind.GroupNorm(6, 2, **RANDOM, rngs=nnx.Rngs(0)) for kind in (jaxseq.nn, nnx))
    expected = jax.jit(lambda: [theirs(rows[None])[0] if len(rows) else rows for rows in x])()
    assert_close(ours(x).to_list(), expected)
    variables = {"params": nnx.to_pure_dict(nnx.state(theirs))}
    assert_close(jaxseq.linen.GroupNorm(2).apply(variables, x).to_list(), expected)


def test_statistics_are_right_far_from_zero():
    values = 1000 + normal(0, 200_000, 8)
    x, exact = Ragged(values, [len(values)]), np.float64(values)
    expected = (exact - exact.mean(0)) / exact.std(0)
    assert_close(jaxseq.apply_group_norm(x, num_groups=8).values, expected, 2e-4)
    assert_close(jaxseq.nn.BatchNorm(8, rngs=nnx.Rngs(0))(x).values, expected, 2e-4)
