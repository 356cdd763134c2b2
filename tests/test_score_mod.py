"""`score_mod` against a dense formula: values, gradients, transformations, compiles and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jaxseq
from jaxseq import Ragged
from jaxseq.attention.score_mod import TracedScoreMod
from tests.helpers import assert_close, normal, ragged, run_onnx, score

LENGTHS = [37, 0, 5]
WEIGHTS = {"table": normal(1, 9, 2), "rate": normal(2, 2), "place": normal(3, 37), "cap": 2.0}


def everything(weights):
    """Its parts are NaN at later keys, which it hides, and beyond the longest sequence."""

    def modify(score, head, query, key):
        bucket = jnp.minimum(query - key, 7) + (query == key)
        score = weights["cap"] * jnp.tanh(score / weights["cap"])
        score += jnp.take(weights["table"], bucket, axis=0)[head] * jnp.sqrt(query - key)
        score -= jax.nn.softplus(weights["rate"][head]) * jnp.log1p(query - key)
        score *= jnp.take(weights["place"], query)
        return jnp.where(key <= query, score, -jnp.inf)

    return modify


def dense(weights, x):
    """One sequence, with `everything` evaluated only where a query sees a key."""
    query, key = np.tril_indices(len(x))
    scores = jnp.einsum("nhd,nhd->hn", x[query], x[key]) / np.sqrt(x.shape[2])
    each = jax.vmap(jax.vmap(everything(weights), (0, None, 0, 0)), (0, 0, None, None))
    logits = jnp.full((2, len(x), len(x)), -jnp.inf)
    logits = logits.at[:, query, key].set(each(scores, jnp.arange(2), query, key))
    return jnp.einsum("hqk,khd->qhd", jax.nn.softmax(logits), x)


def ours(weights, values, lengths=LENGTHS, implementation="auto"):
    x = Ragged(values, lengths, capacity=45)
    options = {"score_mod": everything(weights), "implementation": implementation}
    return jaxseq.dot_product_attention(x, x, x, **options).values


def theirs(weights, values):
    parts = dense(weights, values[:37]), dense(weights, values[37:42]), jnp.zeros((3, 2, 4))
    return jnp.concatenate(parts)


def gradients(fn):
    return jax.value_and_grad(lambda *args: score(fn(*args)), (0, 1))


@functools.cache
def expected():
    return jax.jit(gradients(theirs))(WEIGHTS, ragged(0, LENGTHS, 2, 4, spare=3).values)


@pytest.mark.parametrize("implementation", ["narrow", "wide", "reference"])
def test_values_and_gradients_equal_the_dense_formula(implementation):
    run = jax.jit(gradients(functools.partial(ours, implementation=implementation)))
    assert_close(run(WEIGHTS, ragged(0, LENGTHS, 2, 4, spare=3).values), expected(), 1e-4)


def relative(table, x, implementation="auto", **options):
    def modify(score, head, query, key):
        return score * jax.nn.relu(table[head, jnp.clip(query - key, -2, 2) + 2] + 2)

    options |= {"score_mod": modify, "implementation": implementation}
    return jaxseq.dot_product_attention(x, x, x, **options)


def test_second_derivatives_equal_the_reference():
    @functools.partial(jax.jit, static_argnums=2)
    @jax.grad
    def penalty(table, x, implementation):
        return score(jax.grad(lambda table: score(relative(table, x, implementation)))(table))

    table, x = normal(0, 2, 5), ragged(1, [4, 2], 2, 3, spare=1)
    assert_close(penalty(table, x, "narrow"), penalty(table, x, "reference"), 1e-4)


def test_it_runs_under_vmap_shard_map_and_explicit_axes():
    table, x, lengths = normal(0, 2, 5), normal(1, 2, 4, 2, 3), np.array([4, 2])
    table = jnp.asarray(table)

    def loss(table, x, lengths):
        return score(relative(table, x, "narrow", lengths=lengths))

    whole = jax.jit(jax.grad(loss))(table, x, lengths)
    each = jax.jit(jax.vmap(jax.grad(loss)))(jnp.stack([table] * 2), x[:, None], lengths[:, None])
    assert_close(each.sum(0), whole)
    mesh = jax.make_mesh((2,), ("data",), (AxisType.Auto,))
    specs = {"in_specs": (P(), P("data"), P("data")), "out_specs": P()}
    assert_close(
        jax.jit(jax.shard_map(jax.grad(loss), mesh=mesh, **specs))(table, x, lengths), whole
    )
    mesh = jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
        sharded = jax.device_put((x, lengths), NamedSharding(mesh, P("data")))
        assert_close(jax.jit(jax.grad(loss))(table, *sharded), whole)


def test_it_exports_to_onnx():
    def attend(x, lengths):
        return relative(jnp.asarray(normal(0, 2, 5)), x, lengths=lengths, is_causal=True)

    run = run_onnx(jaxseq.onnx.export(attend, normal(1, 3, 4, 2, 3), np.int32([4, 0, 2])))
    inputs = normal(2, 2, 7, 2, 3), np.int32([3, 6])
    assert_close(run(inputs), attend(*inputs))


def weights_with(score_mod):
    x = normal(0, 1, 3, 2, 4)
    return jaxseq.dot_product_attention_weights(x, x, scale=0.0, score_mod=score_mod)[0]


def softmax_of(table):
    """What `table[key, head]` as the only score gives."""
    return jnp.broadcast_to(jax.nn.softmax(table.T)[:, None], (2, 3, 3))


def test_a_kept_function_reads_the_present_weights_of_a_module():
    embed, gain = nnx.Embed(3, 2, rngs=nnx.Rngs(0)), nnx.Param(jnp.ones(()))

    def modify(score, head, query, key):
        return score + gain * embed(key)[head]

    for seed in range(2):
        embed.embedding[...], gain[...] = jnp.asarray(normal(seed, 3, 2)), jnp.float32(seed + 1)
        assert_close(weights_with(modify), softmax_of((seed + 1) * normal(seed, 3, 2)))


def test_a_linen_module_can_be_initialised_and_trained_inside_it():
    class Model(linen.Module):
        @linen.compact
        def __call__(self):
            embed = linen.Embed(3, 2, name="table")
            return weights_with(lambda score, head, query, key: score + embed(key)[head])

    variables = jax.jit(Model().init)(jax.random.key(0))
    got = jax.jit(jax.grad(lambda variables: score(Model().apply(variables))))(variables)
    (table,) = jax.tree.leaves(variables)
    assert_close(got, jax.jit(jax.grad(lambda table: score(softmax_of(table))))(table))


def test_functions_compare_by_what_they_compute():
    def make(table=1.0, shift=0.0, branch=1.0, slope=1.0):
        table = jnp.full(2, table)
        straight = jax.custom_jvp(lambda x: jnp.round(x))
        straight.defjvp(lambda xs, dots: (jnp.round(xs[0]), slope * dots[0]))

        @jax.jit
        def modify(score, head, query, key):
            score = jax.lax.cond(query > key, lambda: score * branch, lambda: score * jnp.nan)
            return straight(jax.nn.relu(score)) + table[head] + shift

        return jax.tree.structure(TracedScoreMod.of("test", modify, jnp.dtype("float32"), ()))

    assert make() == make(table=2.0)
    assert hash(make()) == hash(make(table=2.0))
    for change in ("shift", "branch", "slope"):
        assert make() != make(**{change: 3.0})


def test_a_half_precision_table_gets_an_accurate_gradient():
    zeros, value = jnp.zeros((1, 600, 1, 1)), (jnp.arange(600.0) % 2).reshape(1, 600, 1, 1)

    def loss(table):
        def modify(score, head, query, key):
            return score + table[(query * 0 + key) % 2]

        return jaxseq.dot_product_attention(zeros, zeros, value, score_mod=modify).sum()

    assert_close(jax.jit(jax.grad(loss))(jnp.zeros(2, "bfloat16")), np.array([-150, 150]), 1e-3)


@pytest.mark.parametrize(
    ("score_mod", "message"),
    [
        (lambda score, head, query, key: key <= query, "got bool.*To hide a key"),
        (lambda score, head, query, key: score + jnp.ones(2), r"one score, got float32\[2\]"),
        (jnp.ones(3), "`score_mod` must be a function"),
    ],
)
def test_it_names_what_is_wrong(score_mod, message):
    with pytest.raises(TypeError, match=message):
        weights_with(score_mod)
