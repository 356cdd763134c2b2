"""`Ragged.map`: what it accepts, what it refuses, and that chunks change no result."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from jax import lax

from jaxseq import Ragged
from tests.helpers import assert_close, assert_zero, normal, ragged, score

WIDTH = 6
W = normal(0, WIDTH, WIDTH)


def labels_of(x):
    return jnp.argmin(x, axis=1)


def numbers(x):
    return jnp.arange(x.shape[0])


IN_CHUNKS = {
    "mlp": lambda x: jax.nn.gelu(x @ W + W[:1]) @ W,
    "kinks": lambda x: jax.nn.relu(x * (x > 0.5)) + jax.nn.softplus(x) + jnp.log(jnp.abs(x)),
    "softmax": lambda x: jax.nn.softmax(x.T, axis=0).T,
    "heads": lambda x: jnp.tanh(x.reshape(len(x) * 3, 2) @ W[:2, :2]).reshape(len(x), 3, 2),
    "slices": lambda x: jnp.concatenate([x[:, ::-1], jnp.pad(x[:, 1:3], ((0, 0), (1, 0)))], 1),
    "order": lambda x: jnp.sort(x, 1)[:, :2] * lax.top_k(x, 2)[0] + jnp.cumsum(x, 1)[:, -2:],
    "lookup": lambda x: jnp.asarray(W)[labels_of(x)] * x[:, jnp.array([0, 0, 1, 1, 2, 2])],
    "loss": lambda x: optax.softmax_cross_entropy_with_integer_labels(x, labels_of(x)),
    "update": lambda x: x.at[:, 0].set(1.0) * jax.nn.one_hot(labels_of(x), WIDTH),
    "vmap": jax.vmap(lambda token: jnp.outer(token, token)[jnp.argmax(token)]),
    "stack": jax.checkpoint(lambda x: jnp.stack([x, jnp.ones_like(x)], 2).sum(1)),
    "conv": lambda x: lax.conv(x[:, None, :], W[:2, None, :3], (1,), "SAME"),
}
ON_THE_WHOLE_BUFFER = {
    "indexing": lambda x: x[numbers(x), labels_of(x)] + x[np.arange(len(x)), labels_of(x)],
    "scatter": lambda x: x.at[numbers(x), labels_of(x)].mul(2.0, unique_indices=True),
    "scan": lambda x: lax.scan(lambda h, w: (jnp.tanh(h + x * w[None]), h), 0 * x, W)[0],
    "lax.map": lambda x: lax.map(jnp.cumsum, x),
    "cond": lambda x: lax.cond(W[0, 0] > 0, jnp.sin, jnp.cos, x),
    "custom_vjp": jax.custom_gradient(lambda x: (jnp.round(x), lambda g: g)),
}
MIXING = {
    "cumsum": (lambda x: jnp.cumsum(x, 0), "sequence_cumsum"),
    "mean": (lambda x: x - x.mean(0, keepdims=True), "sequence_pool"),
    "softmax": (lambda x: jax.nn.softmax(x, 0), "sequence_softmax"),
    "flip": (lambda x: x[::-1], "sequence_reverse"),
    "roll": (lambda x: jnp.roll(x, 1, 0), "sequence_slice"),
    "first": (lambda x: x - x[:1], "sequence_slice"),
    "overwrite": (lambda x: x.at[0].set(0.0), "sequence_slice"),
    "sort": (lambda x: jnp.sort(x, 0), "mixes rows"),
    "permute": (lambda x: x[(numbers(x) + 1) % WIDTH], "mixes rows"),
    "by data": (lambda x: x[labels_of(x)], "mixes rows"),
    "attention": (lambda x: x @ x.T, "dot_product_attention"),
    "square": (lambda x: x + x.T, "mixes rows"),
    "transpose": (lambda x: x.T, "first axis"),
    "mixer": (lambda x: W @ x, "mixes rows"),
    "regroup": (lambda x: x.reshape(4, 9).cumsum(1).reshape(x.shape), "sequence_reshape"),
    "place": (lambda x: x + jnp.sin(numbers(x))[:, None], "x.positions"),
    "recur": (lambda x: lax.scan(lambda h, t: (h + t, h), jnp.zeros(WIDTH), x)[1], "scan_seq"),
    "in a loop": (lambda x: lax.fori_loop(0, 2, lambda i, h: h[::-1] + x, W), "sequence_reverse"),
    "in a rule": (jax.custom_gradient(lambda x: (x[::-1], lambda g: g)), "sequence_reverse"),
    "unknown": (lambda x: jax.pure_callback(np.flipud, x, x), "nothing shows"),
}


def has_loop(fn, *args):
    return "while" in str(jax.make_jaxpr(fn)(*args))


@pytest.mark.quick
@pytest.mark.parametrize("name", IN_CHUNKS | ON_THE_WHOLE_BUFFER)
def test_a_token_wise_function_gives_what_it_does_on_the_tokens_alone(name):
    fn, x = (IN_CHUNKS | ON_THE_WHOLE_BUFFER)[name], ragged(1, [150, 0, 30], WIDTH, spare=121)

    def mapped(values, x):
        return x.with_flat_values(values).map(fn).values

    def run(fn, values, *rest):
        return jax.jit(jax.grad(lambda v, *r: (score(y := fn(v, *r)), y), has_aux=True))(
            values, *rest
        )

    results = run(mapped, x.values, x)
    assert_close([y[:180] for y in results], run(fn, x.values[:180]))
    assert_zero([y[180:] for y in results])
    assert has_loop(mapped, x.values, x) == (name in IN_CHUNKS)


@pytest.mark.quick
@pytest.mark.parametrize("name", MIXING)
def test_a_function_that_mixes_rows_is_refused(name):
    fn, advice = MIXING[name]
    x = ragged(0, [3, 2], WIDTH, spare=1)  # As many rows as features, so sizes tell nothing.
    with pytest.raises(ValueError, match=advice):
        jax.eval_shape(lambda x: x.map(fn), x)


@pytest.mark.quick
def test_a_refused_module_keeps_its_state_even_if_its_steps_are_compiled_already():
    norm, x = nnx.BatchNorm(WIDTH, rngs=nnx.Rngs(0)), ragged(0, [3, 2], WIDTH)
    norm(jnp.asarray(x.values))
    before = norm.mean[...]
    with pytest.raises(ValueError, match="BatchNorm"):
        x.map(norm)
    assert_close(norm.mean[...], before, 0)
    norm.eval()
    assert_close(x.map(norm).values, norm(x.values))


@pytest.mark.quick
def test_state_changes_once_and_no_chunk_repeats_a_dropout_mask():
    dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))
    x = Ragged(np.ones((600, 32), np.float32), [600], capacity=700)
    expected = nnx.clone(dropout)(jnp.ones((700, 32)))[:600]
    assert_close(nnx.jit(lambda module, x: x.map(module))(dropout, x).values[:600], expected, 0)
    assert dropout.rngs.count[...] == 1


@pytest.mark.parametrize("wrap", [jax.jit, lambda fn: fn])
def test_a_linen_module_made_inside_closes_over_positions_in_a_nearly_empty_buffer(wrap):
    class Model(linen.Module):
        @linen.compact
        def __call__(self, x):
            return x.map(lambda rows: linen.Dense(2)(rows) + x.positions[:, None])

    x = ragged(0, [3, 2], WIDTH, spare=500)
    y, variables = wrap(Model().init_with_output)(jax.random.key(0), x)
    (dense,) = variables["params"].values()
    assert_close(y.values[:5], x.values[:5] @ dense["kernel"] + np.array([0, 1, 2, 0, 1])[:, None])


def test_an_eager_call_runs_on_few_rows_unless_it_closes_over_them_all():
    x, sizes = ragged(0, [3, 2], WIDTH, spare=995), []

    def double(rows):
        sizes.append(len(rows))
        return 2 * rows

    assert_close(x.map(double).values, np.nan_to_num(2 * x.values))
    x.map(lambda rows: double(rows) + x.positions[:, None])
    assert sizes == [128, 1000]


@pytest.mark.parametrize("total", [0, 1, 640, 1100])
def test_deep_products_and_second_derivatives_in_chunks_of_every_size(total):
    x = ragged(0, [total], 2, spare=1100 - total)
    weights = normal(1, 2, 512), normal(2, 512, 3) / 20

    assert_close(
        _in_chunks(weights, x), _derivatives(weights, np.nan_to_num(x.values), total), 1e-4
    )


def _network(weights, rows):
    return jnp.tanh(jax.nn.softplus(rows @ weights[0]) @ weights[1])


def _twice(loss, weights):
    return jax.grad(loss)(weights), jax.grad(lambda w: score(jax.grad(loss)(w)[0] / 100))(weights)


@jax.jit
def _in_chunks(weights, x):
    return _twice(lambda w: score(x.map(lambda rows: _network(w, rows)).values), weights)


@jax.jit
def _derivatives(weights, rows, total):
    live = (jnp.arange(len(rows)) < total)[:, None]
    return _twice(lambda w: score(jnp.where(live, _network(w, rows), 0)), weights)


def test_numpy_code_is_held_to_the_same_rule():
    x = ragged(0, [3, 2], WIDTH, spare=1)
    assert_close(x.map(np.tanh), x.map(jnp.tanh))
    assert_close(x.map(lambda _: x.positions).values, x.positions)
    for fn in (lambda x: np.asarray(x).cumsum(0), lambda x: jnp.asarray(np.asarray(x)[::-1])):
        with pytest.raises(ValueError, match="changes with the other rows"):
            x.map(fn)


@pytest.mark.parametrize("capacity", [17, 600])
def test_costly_rows_give_the_same_results_at_every_fill(capacity):
    """Large chunks, small chunks and both, also in a buffer too small for cheap rows to chunk."""
    kernel, values = 0.1 * normal(1, WIDTH, 2**17 // WIDTH + 1), normal(2, capacity, WIDTH)

    def fn(kernel, x):
        return jnp.tanh(x @ kernel)[:, :2]

    @jax.jit
    def mapped(kernel, values, lengths):
        return Ragged(values, lengths, capacity=capacity).map(lambda x: fn(kernel, x)).values

    def plain(kernel, values, lengths):
        return jnp.where(jnp.arange(capacity)[:, None] < lengths[0], fn(kernel, values), 0)

    pulls = [jax.jit(jax.grad(lambda *a, f=f: score(f(*a)), (0, 1))) for f in (mapped, plain)]
    for share in 0, 0.05, 0.2, 0.3, 0.5, 0.55, 0.75, 0.8, 1:
        arguments = kernel, values, jnp.array([round(share * capacity)])
        assert_close(mapped(*arguments), plain(*arguments))
        assert_close(*(pull(*arguments) for pull in pulls), 1e-4)
    assert has_loop(mapped, *arguments)


def test_an_input_that_does_not_move_adds_nothing_to_a_slope():
    kernel, x = jnp.ones((WIDTH, 2**15)), Ragged(jnp.zeros((15, WIDTH)), [15], capacity=20)

    @jax.jit
    def mapped(kernel, x):
        return x.map(lambda x: (jnp.sqrt(x) @ kernel)[:, :2]).values

    assert_zero(jax.jvp(lambda kernel: mapped(kernel, x), (kernel,), (kernel,)))
