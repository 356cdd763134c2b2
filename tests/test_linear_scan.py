"""`linear_scan` against a Python loop, and `scan_sequences` over several inputs."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import Ragged, linear_scan
from tests.helpers import assert_close, fill_padding, live_mask, normal, ragged, run_onnx

LENGTHS, TIME = np.array([0, 4, 1, 0, 3], np.int32), 5
IMPLEMENTATIONS = ["narrow", "wide", "reference"]


def complex_normal(seed, *shape):
    return normal(seed, *shape) + 1j * normal(seed + 10, *shape)


def in_python(a, b, state, reverse):
    h = jnp.zeros_like(b)
    for row, length in enumerate(LENGTHS):
        for time in sorted(range(length), reverse=reverse):
            factor = a if a.ndim == 1 else a[row, time]
            state = state.at[row].set(factor * state[row] + b[row, time])
            h = h.at[row, time].set(state[row])
    return h, state


def in_form(form, a, b, state, **options):
    """Takes and returns padded arrays."""

    def convert(x):
        if x.ndim == 1 or form == "padded":
            return x
        if form == "time_major":
            return x.swapaxes(0, 1)
        if form == "packed":
            return jaxseq.pack_padded_sequence(x, LENGTHS, batch_first=True)
        return Ragged.from_padded(x, LENGTHS, capacity=11)

    if form in ("padded", "time_major"):
        options |= {"lengths": LENGTHS, "batch_first": form == "padded"}
    h, final = linear_scan(convert(a), convert(b), state, **options)
    if form == "packed":
        return jaxseq.pad_packed_sequence(h, batch_first=True, total_length=TIME)[0], final
    return h.to_padded(TIME) if form == "ragged" else convert(h), final


def with_gradients(fn, *args):
    """The real and imaginary parts of the results, and of the gradients of a scalar of them."""

    def loss(*args):
        results = fn(*args)
        return sum(jnp.sin(y.real + 2 * y.imag).sum() for y in results), results

    found = jax.jit(jax.grad(loss, (0, 1, 2), has_aux=True))(*args)
    return [(np.real(x), np.imag(x)) for x in jax.tree.leaves(found)]


@pytest.mark.parametrize(
    ("form", "draw", "constant", "reverse"),
    [
        ("ragged", complex_normal, False, False),
        ("padded", normal, False, True),
        ("time_major", complex_normal, True, False),
        ("packed", normal, True, True),
    ],
)
def test_values_and_gradients_match_a_loop(form, draw, constant, reverse):
    a, b = (fill_padding(draw(seed, 5, TIME, 2), LENGTHS) for seed in (0, 1))
    args = draw(0, 2) if constant else a, b, draw(2, 5, 2)
    expected = with_gradients(lambda *args: in_python(*args, reverse), *args)
    for name in IMPLEMENTATIONS:
        options = {"reverse": reverse, "implementation": name}
        found = with_gradients(lambda *args, o=options: in_form(form, *args, **o), *args)
        assert_close(found, expected)


@pytest.mark.quick
@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_nan_stays_in_its_sequence_and_mapped_lengths_work(name):
    def run(a, b, lengths):
        def total(a, b):
            h, final = linear_scan(a, b, lengths=lengths, implementation=name)
            return jnp.sin(h).sum() + final.sum(), h

        return jax.grad(total, (0, 1), has_aux=True)(a, b)

    clean = normal(0, 2, 3, 4)
    spoiled = np.where(np.arange(3)[:, None] == 1, np.nan, clean)
    a, b = np.stack([clean, spoiled, clean, clean], 1)
    lengths = np.array([[4, 4, 3], [4, 4, 3], [4, 0, 1], [4, -1, 3]], np.int32)
    for result in jax.tree.leaves(jax.jit(jax.vmap(run))(a, b, lengths)):
        assert_close(result[1, ::2], result[0, ::2], 0)
        assert_close(result[2, 0], result[0, 0], 0)
        assert not np.asarray(result[2])[~live_mask(lengths[2], 4)].any()
        assert np.isnan(result[1, 1]).any() and np.isnan(result[3, 0]).any()


def test_growth_that_overflows_leaves_a_state_of_zero_alone():
    b = np.zeros((1, 32), np.float32)
    b[0, -1] = 1
    assert_close(linear_scan(1e10, b, implementation="wide")[0], b, 0)


def test_half_precision_keeps_a_float32_state_and_gradient():
    def total(a):
        h, final = linear_scan(a, jnp.ones((1, 1024), jnp.bfloat16))
        assert (h.dtype, final.dtype) == (jnp.bfloat16, jnp.float32)
        return final.sum()

    assert_close(jax.jit(jax.value_and_grad(total))(jnp.bfloat16(1)), (1024, 512 * 1023), 4e-3)


@pytest.mark.parametrize("shape", [(0, 3, 2), (2, 0, 2)])
def test_empty_batches_keep_their_state(shape):
    state = jnp.ones((shape[0], 2))
    assert_close(linear_scan(jnp.ones(shape), jnp.ones(shape), state), (np.ones(shape), state))


def test_it_exports_in_both_layouts():
    def run(x, padded, lengths):
        h, final = linear_scan(x, x, reverse=True)
        return h.values, final, linear_scan(0.5, padded, lengths=lengths)

    args = ragged(0, [2, 0, 3], 2, spare=1), fill_padding(normal(1, 5, TIME, 2), LENGTHS), LENGTHS
    assert_close(run_onnx(jaxseq.onnx.export(run, *args))(args), jax.jit(run)(*args))


@pytest.mark.parametrize(
    ("a", "state", "message"),
    [
        (np.ones((2, 3, 1)), None, r"a token of `a` must be \(4,\)"),
        (np.ones((1, 3, 4)), None, r"`a` must be \[batch=2"),
        (np.ones((3, 4)), None, "`a` must be"),
        (np.ones(3), None, "a token of `a`"),
        (np.ones((2, 3, 4), int), None, "must be floating-point or complex"),
        (Ragged(np.ones((6, 4)), [3, 3]), None, "same form"),
        (0.5, np.ones((1, 4)), r"`initial_state` must be \[batch=2"),
        (0.5, np.ones((2, 1)), "a token of `initial_state`"),
    ],
)
def test_nothing_broadcasts_by_accident(a, state, message):
    with pytest.raises((ValueError, TypeError), match=message):
        linear_scan(a, np.ones((2, 3, 4)), state)


def decay(rate, h, x):
    h = jnp.exp(-rate * x["gap"])[:, None] * h + x["value"]
    return h, h


@pytest.mark.parametrize("name", IMPLEMENTATIONS)
def test_a_cell_reads_a_pytree_of_inputs(name):
    value, gaps = ragged(0, [3, 0, 2], 2, spare=3), np.array([1, 2, 0, 3, 1], np.int32)

    def ours(rate, rows, state):
        x = {"value": value.with_flat_values(rows), "gap": Ragged(gaps, value.lengths, capacity=8)}
        h, final = jaxseq.scan_sequences(decay, rate, x, state, implementation=name)
        return h.flat_values, final

    def theirs(rate, rows, state):
        a = Ragged(jnp.tile(jnp.exp(-rate * gaps)[:, None], (1, 2)), value.lengths, capacity=8)
        h, final = linear_scan(a, value.with_flat_values(rows), state, implementation="reference")
        return h.flat_values, final

    args = 0.3, value.values, normal(1, 3, 2)
    assert_close(with_gradients(ours, *args), with_gradients(theirs, *args))


def test_inputs_with_different_lengths_are_bad_lengths():
    def run(lengths):
        x = {"value": Ragged(np.ones((3, 1)), [2, 1]), "gap": Ragged(np.ones(3), lengths)}
        h, final = jaxseq.scan_sequences(decay, 1.0, x, jnp.zeros((2, 1)))
        return h.values, final

    with pytest.raises(jaxseq.LengthError, match=r"x\['gap'\].* must have the same lengths"):
        run([1, 2])
    assert all(np.isnan(y).all() for y in jax.jit(run)(np.array([1, 2])))
