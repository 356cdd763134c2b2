"""Models that users put together from Flax and plain JAX: they export, or are refused."""

import math
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from jax import lax

import jaxseq
from jaxseq.core.parts import Norm
from jaxseq.onnx import ExportError, export
from tests.helpers import assert_close, normal, run_onnx
from tests.test_onnx import check


def check_rows(fn, *counts):
    """Exports for a symbolic number of rows `[4]`, and compares at `counts` of them."""
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 4"), "float32")
    return check(fn, [rows], *([normal(n, n, 4)] for n in counts))


def with_random_weights(module):
    state = nnx.state(module, nnx.Param)
    nnx.update(module, jax.tree.map(lambda x: jnp.asarray(normal(x.size, *x.shape)), state))
    return module


def test_flax_layers_and_activations():
    options = {"rngs": nnx.Rngs(0)}
    zeros = nnx.initializers.zeros  # The weights are replaced, and random ones are slow to draw.
    linear = nnx.Linear(4, 4, kernel_init=zeros, **options)
    embed = nnx.Embed(3, 4, embedding_init=zeros, **options)
    layers = [
        nnx.LoRA(4, 2, 4, base_module=linear, a_initializer=zeros, **options),
        nnx.LayerNorm(4, **options),
        nnx.LayerNorm(4, use_fast_variance=False, **options),
        nnx.RMSNorm(4, **options),
    ]
    *layers, embed = map(with_random_weights, [*layers, embed])
    functions = [nnx.silu, nnx.gelu, partial(nnx.gelu, approximate=False), nnx.softplus]

    def fn(x):
        ids = (2 * x).astype(jnp.int32)  # Those out of range give NaN.
        embedded = jnp.nan_to_num(embed(ids), nan=9)
        return [f(x) for f in (*layers, *functions)], embedded, jnp.logaddexp(x, x[::-1])

    check_rows(fn, 7, 0)


def test_gates_use_the_runtimes_fast_nodes():
    kinds = check_rows(lambda x: (nnx.silu(x), nnx.gelu(x, approximate=False)), 3)
    assert {"Sigmoid", "Erf"} <= set(kinds) and "Exp" not in kinds


def test_logarithmic_buckets_of_relative_positions():
    def buckets(x):
        distance = jnp.arange(x.shape[0]) - 140
        steps = jnp.log(jnp.abs(distance) / 8) / math.log(128 / 8) * 8
        far = jnp.clip(8 + steps.astype(jnp.int32), 8, 15)
        return 16 * (distance > 0) + jnp.where(jnp.abs(distance) < 8, jnp.abs(distance), far)

    check_rows(buckets, 281)


@pytest.mark.parametrize("dtype", ["float32", "int32"])
def test_convolutions(dtype):
    def convolve(x, stride, padding, dilation, groups, input_dilation=1):
        kernel = (3 * normal(0, 3, 4 // groups, 4)).astype(dtype)
        options = [stride], padding, [input_dilation], [dilation], ("NWC", "WIO", "NWC"), groups
        return lax.conv_general_dilated((3 * x[None]).astype(dtype), kernel, *options)

    options = [(2, "SAME", 1, 1), (1, "VALID", 2, 2), (3, [(4, -1)], 2, 4), (1, [(2, 0)], 1, 1)]
    kinds = check_rows(lambda x: [convolve(x, *each) for each in options], 8, 1, 0)
    assert ("Conv" in kinds) == (dtype == "float32")
    check_rows(lambda x: convolve(x, 1, [(-1, 3)], 1, 1, input_dilation=2), 5)


def test_windows():
    def fn(x):
        holes = jnp.where(x > 1.5, jnp.nan, jnp.where(x < 0, -jnp.inf, x))
        peaks = lax.reduce_window(holes, -jnp.inf, lax.max, (3, 1), (2, 1), "SAME")
        return (
            jnp.nan_to_num(peaks, nan=9, neginf=-9),
            lax.reduce_window(x, 0.0, lax.add, (2, 2), (1, 2), "VALID", window_dilation=(2, 1)),
            lax.reduce_window(x, jnp.inf, lax.min, (2, 2), (3, 1), [(1, 2), (0, 1)], (1, 2)),
            lax.pad(x, 7.0, [(1, 0, 0), (-1, 2, 1)]),
        )

    check_rows(fn, 8, 1, 0)


def test_wrapped_calls_export_what_they_compute():
    forward = jax.custom_jvp(jnp.sin)
    forward.defjvps(lambda tangent, y, x: tangent)
    backward = jax.custom_vjp(jnp.cos)
    backward.defvjp(lambda x: (jnp.cos(x), None), lambda _, cotangent: (cotangent,))

    def fn(x):
        y = lax.optimization_barrier(jax.checkpoint(lambda x: backward(forward(x)))(x))
        return lax.platform_dependent(y, cpu=jnp.exp, default=jnp.tanh).cumsum(0)

    with jax.numpy_dtype_promotion("strict"):
        check_rows(fn, 3)


def test_complex_numbers():
    def fn(x):
        z, w = lax.complex(x, x[::-1]), jnp.exp(1j * x - 0.5)
        picked = z.at[jnp.arange(x.shape[0]) + 1].get(mode="fill", fill_value=2 - 3j)
        totals = lax.scan(lambda h, row: (h * 0.5j + row, h), z.sum(0), w, reverse=True)[1]
        results = z / (w + 2), z.conj() @ w.T, z**3, picked, totals, jnp.where(x > 0, z, 1j)
        return [(y.real, y.imag) for y in results], jnp.abs(z), z != w, jnp.cumprod(x, 0)

    check_rows(fn, 5, 0)


def test_fourier_transforms():
    def fn(x):
        spectra = [jnp.fft.rfft(x, size) for size in (4, 7, 400)]
        return [(jnp.abs(z), jnp.fft.irfft(z), jnp.fft.irfft(z, 7)) for z in spectra]

    check_rows(fn, 3, 0)


def test_a_norm_under_vmap_and_grad_is_not_taken_for_the_plain_one():
    norm = Norm(jnp.arange(4.0), None, 1e-3)
    across = jax.vmap(norm, 2, 2)
    check_rows(lambda x: across(x[:, :, None] * x[:, None, ::-1]), 3)
    check_rows(jax.grad(lambda x: jnp.sin(norm(x)).sum()), 3)


BRANCHES = {
    "equal": lambda x: x if x.shape[0] == 2 else -x,
    "equal to another size": lambda x: x if x.shape[0] == 5 else -x,
    "unequal shapes": lambda x: x if x.shape != (2, 3) else -x,
    "greater": lambda x: x if x.shape[0] > 2 else -x,
    "odd": lambda x: x if x.shape[0] % 2 else -x,
    "in a set": lambda x: x if x.shape[0] in {2, 4} else -x,
    "inside jit": jax.jit(lambda x: x * (x.shape[0] == 2)),
}


@pytest.mark.parametrize("name", BRANCHES)
def test_a_branch_on_a_size_fixes_that_axis_or_is_refused(name):
    fn, x = BRANCHES[name], normal(0, 2, 3)
    proto = export(fn, x)
    assert proto.graph.input[0].type.tensor_type.shape.dim[0].dim_value == 2
    assert_close(run_onnx(proto)(x), [fn(x)])
    with pytest.raises(ExportError, match="symbolic"):
        export(fn, jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 3"), "float32"))


def test_a_check_that_sizes_agree_leaves_them_symbolic():
    def fn(x, y):
        assert x.shape[0] != -1 and x.shape != ()
        return x.sum() + y.sum() * (x.shape[0] == y.shape[0])

    check(fn, [normal(0, 2), normal(1, 2)], [normal(2, 5), normal(3, 5)])


def test_an_empty_example_takes_its_own_branch():
    check(lambda x: x.sum() + (1 if x.shape[0] > 0 else 2), *[[normal(0, 0)]] * 2)


@pytest.mark.parametrize(
    "build",
    [
        partial(nnx.Dropout, 0.5),
        partial(nnx.BatchNorm, 4),
        partial(jaxseq.nn.MultiHeadAttention, 4, 1, dropout_rate=0.5),
    ],
)
def test_a_module_in_train_mode_is_refused(build):
    module, x = build(rngs=nnx.Rngs(0)), jax.ShapeDtypeStruct((2, 3, 4), "float32")
    with pytest.raises(ExportError, match="eval"):
        export(module, x)
    module.eval()
    assert export(module, x).graph.output


def test_a_random_key_is_refused():
    with pytest.raises(ExportError, match="random keys"):
        export(lambda key: jax.random.normal(key), jax.random.key(0))


def test_a_parameter_that_a_rule_does_not_know_is_refused():
    with pytest.raises(ExportError, match="novelty=1"):
        export(lambda x: lax.neg_p.bind(x, novelty=1), np.ones(2, "f"))
