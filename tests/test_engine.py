"""The recurrent engine: its schedule at every size, streaming, dropout and errors."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import jaxseq
from jaxseq import LSTMState, Ragged
from jaxseq.recurrent.backends import cpu
from tests.helpers import assert_close, normal, ragged, randomised, score

LSTM = randomised(jaxseq.init_lstm, 3, 4, bidirectional=True)


@functools.partial(jax.jit, static_argnums=2)
def with_gradients(x, state, implementation):
    def loss(params, values, state):
        results = jaxseq.apply_recurrent(
            params, x.with_flat_values(values), initial_state=state, implementation=implementation
        )
        return score(results), results

    return jax.grad(loss, (0, 1, 2), has_aux=True)(LSTM, x.values, state)


@pytest.mark.parametrize(
    ("batch", "capacity"),
    [(1, 9), (5, 1030), (50, 1100)]
    + [pytest.param(*x, marks=pytest.mark.exhaustive) for x in [(1, 600), (4, 257), (200, 700)]],
)
@given(data=st.data())
def test_any_lengths_agree_with_the_reference(batch, capacity, data):
    """Totals on both sides of a chunk's end, in one lane and in many, read ahead or not."""
    edges = np.minimum([255, 256, 257, capacity], capacity).tolist()
    total = data.draw(st.integers(0, capacity) | st.sampled_from(edges))
    cuts = data.draw(st.lists(st.integers(0, total), min_size=batch - 1, max_size=batch - 1))
    if data.draw(st.booleans()):  # Nearly equal lengths get a lane each.
        cuts = np.arange(1, batch) * total // batch
    x = ragged(0, np.diff([0, *sorted(cuts), total]), 3, spare=capacity - total)
    state = LSTMState(normal(1, 2, batch, 4), normal(2, 2, batch, 4))
    expected = with_gradients(x, state, "reference")
    for implementation in ("narrow", "wide"):
        assert_close(with_gradients(x, state, implementation), expected, 1e-4)


@pytest.mark.parametrize(
    ("batch", "bound"), [(4, 40), (12, 30), (40, 33)], ids=["one chunk", "chunks", "shared lanes"]
)
@given(data=st.data())
def test_static_loops_hold_every_token_of_a_bounded_batch(batch, bound, data):
    capacity, lengths = 70, []
    for wanted in data.draw(st.lists(st.sampled_from([0, 1, 4, 5, bound]), min_size=batch))[:batch]:
        lengths.append(min(wanted, capacity - sum(lengths)))
    x = ragged(0, lengths, 3, spare=capacity - sum(lengths)).with_max_length(bound)
    state = LSTMState(normal(1, 2, batch, 4), normal(2, 2, batch, 4))
    assert_close(with_gradients(x, state, "wide"), with_gradients(x, state, "reference"), 1e-4)


@pytest.mark.parametrize(
    ("init", "hidden", "lengths", "spare", "avx512"),
    [
        (jaxseq.init_lstm, 128, [30, 0, 12], 2, False),
        (jaxseq.init_lstm, 192, [40], 3, False),
        (jaxseq.init_gru, 224, [9, 0, 3, 20] * 6, 70, False),
        (jaxseq.init_gru, 216, [9, 0, 3, 20] * 4, 70, True),
    ],
    ids=["spare columns", "one lane", "on the left", "five lanes"],
)
def test_the_form_of_a_wide_kernel_changes_no_result(
    init, hidden, lengths, spare, avx512, monkeypatch
):
    monkeypatch.setattr(cpu, "_HAS_AVX512", avx512)
    params, x = randomised(init, 3, hidden, scale=0.05), ragged(0, lengths, 3, spare=spare)

    def loss(params, implementation):
        results = jaxseq.apply_recurrent(params, x, implementation=implementation)
        return score(results), results

    run = jax.jit(jax.grad(loss, has_aux=True), static_argnums=1)
    assert_close(run(params, "narrow"), run(params, "reference"), 1e-4)


@pytest.mark.exhaustive
def test_a_kernel_on_the_left_keeps_second_derivatives_under_vmap(monkeypatch):
    monkeypatch.setattr(cpu, "_HAS_AVX512", False)
    params = randomised(jaxseq.init_gru, 3, 224, scale=0.05)
    batches = ragged(0, [30, 0, 3, 20], 3, spare=2), ragged(1, [1, 7, 40, 5], 3, spare=2)
    x = jax.tree.map(lambda *leaves: jnp.stack(leaves), *batches)

    @functools.partial(jax.jit, static_argnums=0)
    def derivatives(implementation):
        def loss(params):
            apply = functools.partial(jaxseq.apply_recurrent, params, implementation=implementation)
            return jax.vmap(lambda x: score(apply(x)))(x).sum()

        return jax.jvp(jax.grad(loss), (params,), (params,))

    assert_close(derivatives("narrow"), derivatives("reference"), 1e-4)


@pytest.mark.parametrize("implementation", ["narrow", "wide"])
@pytest.mark.parametrize("init", [jaxseq.init_lstm, jaxseq.init_gru])
def test_a_large_buffer_saves_no_gates_and_gives_the_same_gradients(init, implementation):
    hidden, capacity = 32, 2**15 + 1
    params = randomised(init, 3, hidden, bidirectional=True, scale=0.2)
    snug = ragged(0, [300, 0, 1, 17, 40], 3)
    state = jax.tree.map(lambda x: normal(1, *x.shape), params.zero_state(5))

    @functools.partial(jax.jit, static_argnums=(0, 1))
    def pull(capacity, implementation):
        def loss(params, values, state):
            x = snug.with_flat_values(values).with_capacity(capacity)
            options = {"initial_state": state, "implementation": implementation}
            return score(jaxseq.apply_recurrent(params, x, **options))

        total, backward = jax.vjp(loss, params, snug.values, state)
        return backward(jnp.ones_like(total)), jax.tree.leaves(backward)

    gradients, saved = pull(capacity, implementation)
    assert_close(gradients, pull(snug.capacity, "reference")[0], 1e-4)
    assert max(x.size for x in saved) <= capacity * 2 * hidden


@pytest.mark.quick
@pytest.mark.parametrize("init", [jaxseq.init_rnn, jaxseq.init_lstm, jaxseq.init_gru])
def test_streaming_equals_one_call(init):
    params = randomised(init, 3, 4, num_layers=2)
    x = normal(0, 3, 6, 3)
    lengths = np.array([6, 0, 3])
    state, pieces = params.zero_state(3), []
    for start in (0, 2, 4):
        chunk = x[:, start : start + 2], np.clip(lengths - start, 0, 2)
        y, state = jaxseq.apply_recurrent(params, *chunk, initial_state=state)
        pieces.append(y)
    assert_close((jnp.concatenate(pieces, 1), state), jaxseq.apply_recurrent(params, x, lengths))


def test_an_empty_sequence_keeps_its_initial_state():
    state = LSTMState(normal(1, 2, 2, 4), normal(2, 2, 2, 4))
    _, final = jaxseq.apply_recurrent(LSTM, ragged(0, [0, 3], 3), initial_state=state)
    assert_close(jax.tree.map(lambda x: x[:, 0], final), jax.tree.map(lambda x: x[:, 0], state), 0)


def test_a_built_in_cell_scans_like_a_python_loop():
    params, x = randomised(jaxseq.init_gru_cell, 3, 4), normal(0, 2, 5, 3)
    state, ys = params.zero_state(2), []
    for time in reversed(range(5)):
        state, y = jaxseq.gru_cell(params, state, x[:, time])
        ys.insert(0, y)
    assert_close(
        jaxseq.scan_sequences(jaxseq.gru_cell, params, x, reverse=True), (jnp.stack(ys, 1), state)
    )


def test_a_cell_may_close_over_traced_weights():
    def total(scale):
        x = Ragged.from_list([[1.0, 2.0], [3.0]], capacity=5)
        _, state = jaxseq.scan_sequences(lambda _, s, x: (scale * s + x, s), None, x, jnp.ones(2))
        return state.sum()

    assert_close(jax.value_and_grad(total)(2.0), (8.0 + 5.0, 5.0 + 1.0))


def test_layers_run_on_the_innermost_level():
    inner = ragged(0, [2, 0, 3], 3)
    (nested, state), (flat, expected) = (
        jaxseq.apply_recurrent(LSTM, x) for x in (Ragged(inner, [1, 2]), inner)
    )
    assert nested.lengths.tolist() == [1, 2]
    assert_close((nested.values, state), (flat, expected), 0)


def test_bfloat16_keeps_a_float32_state():
    y, state = jaxseq.apply_recurrent(LSTM, normal(0, 2, 5, 3), dtype=jnp.bfloat16)
    assert (y.dtype, state.h.dtype, state.c.dtype) == (jnp.bfloat16, jnp.float32, jnp.float32)


def test_dropout_falls_between_layers_at_its_rate():
    passing = jaxseq.RNNParams(jnp.eye(50), jnp.zeros((50, 50)), None, "relu")
    options = {"dropout_rate": 0.25, "dropout_key": jax.random.key(0)}
    one, two = (
        jaxseq.apply_recurrent(
            jaxseq.RecurrentParams(((passing,),) * n), jnp.ones((20, 20, 50)), **options
        )[0]
        for n in (1, 2)
    )
    assert (one == 1).all()
    assert_close(np.unique(two), np.array([0, 4 / 3]))
    assert np.mean(two == 0) == pytest.approx(0.25, abs=0.01)


@pytest.mark.parametrize(
    ("x", "h", "c", "message"),
    [
        ((3, 1), (3, 4), (3, 4), r"`x` must be \[batch, features=5\], got \(3, 1\)"),
        (
            (3, 5),
            (1, 4),
            (3, 4),
            r"`state.h` must be \[batch=3, hidden=4\], got \(1, 4\); batch comes from `x`",
        ),
        ((3, 5), (3, 4), (1, 4), "`state.c` must be"),
        ((3, 5), (3, 4), (3, 1), "`state.c` must be"),
        ((1, 5), (3, 4), (3, 4), "`state.h` must be"),
        ((5,), (4,), (4,), "`x` must be"),
    ],
)
def test_cells_never_broadcast(x, h, c, message):
    params = randomised(jaxseq.init_lstm_cell, 5, 4)
    for cell in (jaxseq.lstm_cell, jax.jit(jaxseq.lstm_cell)):
        with pytest.raises(ValueError, match=message):
            cell(params, LSTMState(jnp.ones(h), jnp.ones(c)), jnp.ones(x))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"initial_state": LSTM.zero_state(1)}, "`initial_state.h` must be"),
        ({"initial_state": jnp.ones((2, 3, 4))}, "must be an LSTMState"),
        ({"lengths": [1, 2]}, "`lengths` must be"),
        ({"dropout_rate": 0.5}, "needs a `dropout_key`"),
        ({"implementation": "cudnn"}, "must be one of"),
    ],
)
def test_stacks_name_what_is_wrong(options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        jaxseq.apply_recurrent(LSTM, jnp.ones((3, 5, 3)), **options)


@pytest.mark.quick
def test_checked_raises_where_jit_gives_nan():
    def loss(params, lengths):
        return jaxseq.apply_recurrent(params, jnp.ones((2, 3, 3)), lengths)[0].sum()

    for fn in (jax.jit(loss), jax.jit(jax.grad(loss))):
        assert np.isnan(jax.tree.leaves(fn(LSTM, jnp.array([4, 1])))[0]).any()
        assert_close(jaxseq.checked(fn)(LSTM, jnp.array([3, 1])), fn(LSTM, jnp.array([3, 1])))
        with pytest.raises(jaxseq.LengthError, match="`lengths` must be at most 3, got 4"):
            jaxseq.checked(fn)(LSTM, jnp.array([4, 1]))


@pytest.mark.parametrize("implementation", ["narrow", "wide", "reference"])
def test_half_precision_gradients_count_every_token(implementation):
    # With these biases the first unit keeps its state, and the second outputs its candidate.
    bias = np.array([0, 0, 30, -30, 0, 0])
    half = functools.partial(jax.tree.map, lambda x: jnp.asarray(x, jnp.bfloat16))
    params = half(jaxseq.GRUParams(np.zeros((1, 6)), np.zeros((2, 6)), bias))

    def total(params, state):
        x, options = half(np.ones((1, 1024, 1))), {"implementation": implementation}
        y, _ = jaxseq.scan_sequences(jaxseq.gru_cell, params, x, state, **options)
        return y.sum(dtype=jnp.float32)

    d_params, d_state = jax.jit(jax.grad(total, (0, 1)))(params, half(np.ones((1, 2))))
    assert [d_state[0, 0], d_params.bias[5], d_params.input_kernel[0, 5]] == [1024] * 3


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_half_precision_weights_are_drawn_in_float32(dtype):
    init = jax.nn.initializers.orthogonal()
    with jax.numpy_dtype_promotion("strict"):
        half, single = (
            jaxseq.init_gru(jax.random.key(0), 3, 3, recurrent_kernel_init=init, param_dtype=x)
            for x in (dtype, "float32")
        )
        state, x = half.zero_state(1), jnp.ones((1, 2, 3))
        y, _ = jax.eval_shape(lambda: jaxseq.apply_recurrent(half, x, initial_state=state))
    assert y.dtype == jnp.float32
    assert_close(half, jax.tree.map(lambda x: x.astype(dtype), single), 0)
