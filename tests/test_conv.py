"""Convolutions and pooling against Flax on each sequence alone."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import jaxseq
from jaxseq import Ragged
from tests.helpers import assert_close, assert_zero, normal, ragged, randomised, score

LENGTHS = [9, 0, 1, 150, 4]

OPTIONS = {
    "strided": {"kernel_size": 4, "strides": 3},
    "valid": {"kernel_size": 3, "strides": 2, "kernel_dilation": 2, "padding": "VALID"},
    "grouped": {"kernel_size": 2, "padding": [(3, 1)], "feature_group_count": 2},
    "depthwise": {"kernel_size": 5, "padding": "CAUSAL", "feature_group_count": 4},
    "depthwise strided": {
        "kernel_size": 3,
        "strides": 2,
        "kernel_dilation": 3,
        "feature_group_count": 4,
    },
    "depthwise sparse": {"kernel_size": 2, "kernel_dilation": 140, "feature_group_count": 4},
}


def alone(fn, x):
    """Runs a function of one sequence on each that has a token. `x.lengths` is concrete."""
    return [fn(rows) for rows in x if len(rows)]


def tokens_of(y, lengths):
    """The rows of each sequence that has a token."""
    rows = np.split(np.asarray(y.values), np.cumsum(y.lengths))
    assert_zero(rows[-1])
    assert not y.lengths[np.equal(lengths, 0)].any()
    return [z for z, n in zip(rows, lengths, strict=False) if n]


def check_against(ours, theirs, weights, x):
    """Compares the outputs, and the gradients of the weights and the tokens."""

    def gradients(fn):
        def loss(weights, values):
            y = fn(weights, x.with_flat_values(values))
            return score(y), y

        return jax.jit(jax.grad(loss, (0, 1), has_aux=True))(weights, x.values)

    expected, sequences = gradients(lambda w, x: alone(partial(theirs, w), x))
    for fn in ours:
        found, y = gradients(fn)
        assert_close((found, tokens_of(y, x.lengths)), (expected, sequences))


@pytest.mark.parametrize("name", OPTIONS)
def test_each_sequence_equals_flax_on_it_alone(name):
    params = randomised(jaxseq.init_conv, 4, 8, **OPTIONS[name])
    flax = linen.Conv(8, **OPTIONS[name])

    def theirs(params, rows):
        return flax.apply({"params": {"kernel": params.kernel, "bias": params.bias}}, rows)

    ours = [partial(jaxseq.apply_conv, implementation=x) for x in ("narrow", "wide")]
    with jax.numpy_rank_promotion("allow"):
        check_against(ours, theirs, params, ragged(0, LENGTHS, 4, spare=5))


@pytest.mark.parametrize(
    ("kind", "window", "options"),
    [
        ("max", 3, {"strides": 2, "padding": "SAME"}),
        ("max", 5, {}),
        ("avg", 4, {"strides": 3, "padding": [(2, 1)]}),
        ("avg", 140, {"strides": 50, "padding": "SAME", "count_include_pad": False}),
    ],
)
def test_pools_equal_flax(kind, window, options):
    ours, theirs = getattr(jaxseq, f"sequence_{kind}_pool"), getattr(linen, f"{kind}_pool")
    flax_options = options | {"strides": (options.get("strides", 1),)}
    check_against(
        [lambda _, x: ours(x, window, **options)],
        lambda _, rows: theirs(rows[None], (window,), **flax_options)[0],
        (),
        ragged(0, LENGTHS, 2, spare=5),
    )


def test_a_maximum_keeps_nan():
    y = jaxseq.sequence_max_pool(Ragged.from_list([[1, np.nan, 3, 2]]), 2)
    np.testing.assert_equal(y[0].tolist(), [np.nan, np.nan, 3])


@pytest.mark.parametrize("strides", [1, 3])
def test_chunks_with_a_cache_equal_one_call(strides):
    options = {"strides": strides, "padding": "CAUSAL", "kernel_dilation": 2}
    conv = jaxseq.nn.Conv(2, 3, 3, **options, bias_init=nnx.initializers.ones, rngs=nnx.Rngs(0))
    x, sizes = ragged(0, [11, 4], 2), np.array([[1, 0], [0, 2], [6, 1], [1, 1], [3, 0]])
    cache, pieces = conv.init_cache(2), []
    for start, size in zip(sizes.cumsum(0) - sizes, sizes, strict=True):
        cache, y = conv.step(cache, jaxseq.sequence_slice(x, start, size))
        pieces.append(y.to_list())
    assert_close([np.concatenate(rows) for rows in zip(*pieces, strict=True)], conv(x).to_list())


def test_the_modules_have_the_weights_of_flax():
    x, options = ragged(0, [5, 3], 4), {"kernel_size": (3,), "strides": 2, "padding": "CAUSAL"}
    ours, theirs = (kind.Conv(4, 2, **options, rngs=nnx.Rngs(0)) for kind in (jaxseq.nn, nnx))
    assert_close(nnx.state(ours), nnx.state(theirs), 0)
    module = jaxseq.linen.Conv(2, **options)
    shapes = jax.eval_shape(module.init, jax.random.key(0), x)
    variables = {"params": nnx.to_pure_dict(nnx.state(theirs))}
    assert jax.tree.map(jnp.shape, shapes) == jax.tree.map(jnp.shape, variables)
    cache = module.apply(variables, 2, method="init_cache")
    for y in (module.apply(variables, x), module.apply(variables, cache, x, method="step")[1]):
        assert_close(y, ours(x))
    ours.assign(jax.tree.map(jnp.zeros_like, ours.params))
    assert_zero(ours(x).values)


def test_the_capacity_and_the_bound_shrink_with_the_stride():
    x = Ragged.from_list([[normal(0, 30, 1)], [normal(1, 9, 1)]], capacity=100, max_length=40)
    y = jax.eval_shape(partial(jaxseq.sequence_avg_pool, window=5, strides=4), x)
    assert (y.depth, y.innermost.capacity, y.innermost.max_length) == (2, 25, 9)


@pytest.mark.parametrize("implementation", ["narrow", "wide"])
@pytest.mark.parametrize("groups", [1, 16])
def test_memory_does_not_grow_with_the_window(groups, implementation):
    x = Ragged(np.ones((40_000, 16), np.float32), [10] * 4000)
    params = randomised(jaxseq.init_conv, 16, 16, 127, feature_group_count=groups)

    def loss(params, x):
        y = jaxseq.apply_conv(params, x, implementation=implementation)
        return (y**2).sum() + jaxseq.sequence_max_pool(y, 127, padding="SAME").sum()

    program = jax.jit(jax.grad(loss, (0, 1), allow_int=True)).lower(params, x).compile()
    assert program.memory_analysis().temp_size_in_bytes < 16 * x.values.nbytes


def test_a_window_far_from_its_token_sees_only_zeros():
    x = ragged(0, [2, 3], 1)
    assert_zero(jaxseq.sequence_conv(x, normal(0, 2, 1, 1), padding_start=-(2**40)).values)


STRIDED = jaxseq.ConvParams(normal(0, 3, 4, 2), strides=2)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: jaxseq.apply_conv(STRIDED, normal(0, 2, 5, 4), [5, 1]), "must be a Ragged"),
        (lambda: jaxseq.apply_conv(STRIDED, ragged(0, [2], 3)), "features=4"),
        (lambda: jaxseq.init_conv_cache(STRIDED, 1), "padding='CAUSAL'"),
        (lambda: jaxseq.init_conv(None, 4, 6, 3, feature_group_count=4), "out_features=6"),
        (lambda: jaxseq.init_conv(None, 4, 6, (3, 3)), "`kernel_size` must be a static integer"),
        (lambda: jaxseq.sequence_max_pool(ragged(0, [2]), 2, padding="same"), "`padding` must be"),
    ],
)
def test_they_name_what_is_wrong(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_gradients_trace_under_strict_promotion_and_explicit_axes():
    dense, depthwise = (
        randomised(jaxseq.init_conv, 4, 4, 3, padding="CAUSAL", feature_group_count=n)
        for n in (1, 4)
    )

    def loss(x):
        _, y = jaxseq.step_conv(dense, jaxseq.init_conv_cache(dense, 2), x)
        y = jaxseq.apply_group_norm(jaxseq.apply_conv(depthwise, y), num_groups=2)
        stats = jaxseq.BatchStats(jnp.zeros(4), jnp.ones(4))
        _, y = jaxseq.apply_batch_norm(stats, y, use_running_average=False)
        y = jaxseq.sequence_avg_pool(jaxseq.sequence_max_pool(y, 2), 2, strides=2)
        y = jaxseq.sequence_softmax(jaxseq.sequence_cumsum(y).take([1, 1]))
        return jaxseq.sequence_pool(y, "max").sum()

    mesh = jax.make_mesh((2,), ("data",))
    with jax.set_mesh(mesh), jax.numpy_dtype_promotion("strict"):
        x = jax.device_put(ragged(0, [590, 10], 4), jax.P("data"))
        gradient = jax.jit(jax.grad(loss, allow_int=True)).lower(x).out_info
    assert gradient.values.shape == (600, 4)
