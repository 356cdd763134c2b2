"""A cell of the user's own gives what a Python loop gives, however it is cut into stages."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq.recurrent.traced import TracedCell
from tests.helpers import assert_close, normal, ragged, score

WIDTH, LENGTHS = 4, [3, 0, 1, 2]
PARAMS = {name: 0.5 * normal(seed, WIDTH, WIDTH) for seed, name in enumerate("abc")}
FIXED = 0.5 * normal(5, 2 * WIDTH, WIDTH)


def gated(p, h, x):
    gate = jax.nn.sigmoid(jnp.tanh(x @ p["a"]) @ p["b"] + h @ p["c"].T)
    return gate * h + jnp.tanh((gate * h) @ p["a"] + x)


def joined(p, h, x):
    kernel = jnp.concatenate([p["a"], p["b"]]) / jnp.linalg.norm(p["a"])
    both = jnp.concatenate([x @ p["c"], h], 1)
    return jnp.tanh(both @ kernel + both[:, ::2] @ FIXED[:WIDTH])


def not_affine(p, h, x):
    return jnp.sin(jnp.concatenate([h * x, h], 1) @ FIXED + h @ (x.T @ x) + (p["a"] @ x.T).T)


STEPS = {
    # The step, and how many of its products the state meets in `mix`.
    "gated": (gated, 1),
    "joined": (joined, 2),
    "not affine": (not_affine, 0),
    "a product alone": (lambda p, h, x: h @ p["a"], 1),
    "no products": (lambda p, h, x: 0.5 * h, 0),
}


@pytest.mark.parametrize("name", STEPS)
def test_results_and_gradients_are_those_of_a_loop(name):
    step, mixed = STEPS[name]
    x, initial = ragged(0, LENGTHS, WIDTH, spare=2), normal(1, len(LENGTHS), WIDTH)

    def cell(params, h, x):
        return (step(params, h, x),) * 2

    def scanned(params, values, initial):
        y, final = jaxseq.scan_sequences(cell, params, x.with_flat_values(values), initial)
        return y.values[: sum(LENGTHS)], final

    def looped(params, values, initial):
        ys, states = [], list(initial[:, None])
        for row, sequence in enumerate(np.repeat(range(len(LENGTHS)), LENGTHS)):
            states[sequence], y = cell(params, states[sequence], values[row : row + 1])
            ys.append(y)
        return jnp.concatenate(ys), jnp.concatenate(states)

    def run(fn):
        pull = jax.grad(lambda *a: (score(y := fn(*a)), y), (0, 1, 2), has_aux=True)
        return jax.jit(pull)(PARAMS, x.values, initial)

    assert_close(run(scanned), run(looped), 1e-4)
    assert len(TracedCell.of("", "", cell, PARAMS, initial, x.values).state_kernels) == mixed


def test_products_of_the_input_are_done_ahead_of_the_steps():
    h, x = normal(0, 2, WIDTH), normal(1, 2, WIDTH)
    cell = TracedCell.of("", "", lambda p, h, x: (jnp.tanh(x @ p + h),) * 2, PARAMS["a"], h, x)
    assert_close(cell.project(x), [x @ PARAMS["a"]])


def test_a_cell_keeps_its_side_effects():
    seen = []

    def cell(kernel, h, x):
        jax.debug.callback(lambda y: seen.append(y.item()), x @ kernel)
        return h, h

    x = jaxseq.Ragged(jnp.array([[1.0], [2.0]]), [2])
    jax.block_until_ready(jaxseq.scan_sequences(cell, jnp.full((1, 1), 3.0), x, jnp.zeros((1, 1))))
    jax.effects_barrier()
    assert set(seen) == {3, 6}
