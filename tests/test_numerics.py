"""The product that layers share, in bfloat16."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxseq.core.numerics import product
from tests.helpers import assert_close, normal

pytestmark = pytest.mark.quick


@pytest.mark.parametrize("rows", [1, 12, 200])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_bfloat16_product_and_its_gradients_match_float64(rows, transposed):
    """XLA:CPU cannot run such a product once it has folded in a transpose of the result."""
    x, kernel, d_y = (
        normal(seed, *shape, dtype=jnp.bfloat16)
        for seed, shape in enumerate([(rows, 64), (64, 96), (rows, 96)])
    )
    flip = np.transpose if transposed else lambda y: y

    @jax.jit
    def run(x, kernel, d_y):
        y, pull = jax.vjp(lambda *operands: flip(product(*operands)), x, kernel)
        return y, pull(flip(d_y).astype(y.dtype))

    y, gradients = run(x, kernel, d_y)
    x, kernel, d_y = map(np.float64, (x, kernel, d_y))
    assert_close(y, flip(x @ kernel))
    assert_close(gradients, (d_y @ kernel.T, x.T @ d_y), 4e-3)


def test_the_gradient_of_a_bfloat16_product_multiplies_in_bfloat16():
    gradient = jax.grad(lambda *operands: product(*operands).sum(), (0, 1))
    x = jnp.ones((8, 8), jnp.bfloat16)
    lines = jax.jit(gradient).lower(x, x).as_text().splitlines()
    operands = {line.split(" : ")[1].split(" -> ")[0] for line in lines if "dot_general" in line}
    assert operands == {"(tensor<8x8xbf16>, tensor<8x8xbf16>)"}


@pytest.mark.parametrize("kind", ["Explicit", "Auto", "Manual"])
def test_a_bfloat16_gradient_sums_over_devices(kind):
    axis_type = getattr(jax.sharding.AxisType, kind.replace("Manual", "Auto"))
    mesh, rows = jax.make_mesh((2,), ("rows",), (axis_type,)), jax.P("rows")
    x, kernel = normal(0, 8, 4, dtype=jnp.bfloat16), normal(1, 4, 6, dtype=jnp.bfloat16)
    with jax.set_mesh(mesh):
        run = product
        if kind == "Manual":
            run = jax.shard_map(product, in_specs=(rows, jax.P()), out_specs=rows)
        gradient = jax.jit(jax.grad(lambda kernel, x: (run(x, kernel) ** 2).sum() / 2))
        ours = gradient(kernel, jax.device_put(x, rows))
    x, kernel = np.float64(x), np.float64(kernel)
    assert_close(ours, x.T @ x @ kernel, 1e-2)
