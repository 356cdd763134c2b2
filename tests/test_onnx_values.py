"""Exported models against JAX in every dtype, on the values where runtimes disagree."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jaxseq
from tests.helpers import run_onnx

FLOATS = [0, -0.0, 1, -2.5, 0.49999997, 5, -20, 300, 3e9, -3e9, np.inf, -np.inf, np.nan]


def edge_values(dtype):
    if dtype == "bool":
        return np.array([False, True])
    if "float" in dtype:
        with np.errstate(over="ignore"):
            return np.array(FLOATS).astype(dtype)
    limits = np.iinfo(dtype)
    values = [0, 1, 3, -1, -7, limits.bits, limits.min, limits.max, limits.max // 2 + 1]
    return np.array([x for x in values if x >= limits.min], dtype)


def pairs(dtype):
    """Two matrices that hold every pair of edge values."""
    return [x.copy() for x in np.meshgrid(edge_values(dtype), edge_values(dtype))]


def check(fn, *args, tolerance=1e-5):
    """Compares relatively, so that tiny results count. Returns both lists of results."""
    types = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in args]
    actual = run_onnx(jaxseq.onnx.export(fn, *types))(args)
    expected = jax.tree.leaves(jax.jit(fn)(*args))
    for index, (ours, theirs) in enumerate(zip(actual, map(np.asarray, expected), strict=True)):
        same = np.testing.assert_array_equal
        if ours.dtype.kind == "f":
            same = partial(np.testing.assert_allclose, rtol=tolerance, atol=1e-37)
        same(ours, theirs, err_msg=f"result {index}", strict=True)
    return actual, expected


def in_any_dtype(x, y):
    mixed = jnp.where(jnp.tri(len(x), dtype=bool), x, y)
    slots = np.arange(len(x)) // 2
    return (
        (mixed, jnp.maximum(x, y), x < y, jnp.pad(x, 1), jnp.tile(y[:1], (2, 1))),
        (mixed.max(0), mixed.min(1), mixed.argmax(0), mixed.argmin(1)),
        (jnp.argsort(mixed), lax.top_k(mixed, 2), lax.cummax(1 * mixed, 1)),
        (x.at[slots].max(y), x.at[slots].min(y[::-1]), jnp.searchsorted(jnp.sort(x[0]), x[0])),
        [x.astype(dtype) for dtype in ("bool", "int8", "uint32", "int32")],
    )


@pytest.mark.parametrize("dtype", ["float32", "float16", "int16", "uint32", "bool"])
def test_orders_selections_and_casts(dtype):
    check(in_any_dtype, *pairs(dtype))


@pytest.mark.parametrize("dtype", ["int8", "int32", "uint64"])
def test_integers_divide_shift_and_wrap_as_in_xla(dtype):
    def fn(x, y):
        shifts = lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic
        return (
            [op(x, y) for op in (lax.div, lax.rem, *shifts)],
            (-x, x**5, lax.clz(x), lax.population_count(x), x @ y),
            (y.sum(1, x.dtype), y.prod(1, x.dtype), lax.cumsum(x, 1)),
        )

    with jax.enable_x64(dtype == "uint64"):
        check(fn, *pairs(dtype))


@pytest.mark.parametrize(
    ("dtype", "tolerance"), [("float32", 1e-5), ("float64", 1e-11), ("bfloat16", 1e-2)]
)
def test_special_functions_keep_their_tails(dtype, tolerance):
    def fn(x):
        functions = lax.erf, lax.erfc, lax.logistic, lax.expm1, lax.log1p, lax.round, jnp.log2
        return [f(x.astype(dtype)).astype(x.dtype) for f in functions]

    with jax.enable_x64(dtype == "float64"):
        check(fn, edge_values(dtype.replace("bfloat16", "float32")), tolerance=tolerance)


def test_angles_in_every_quadrant():
    check(lambda y, x: (jnp.arctan2(y, x), jnp.cbrt(x)), *pairs("float32"))


def test_zeros_keep_their_sign():
    def fn(x, y):
        chosen = jnp.where(x < 1, x, y), jnp.where(y < 1, x, 7), jnp.where(y < 1, -0.0, x)
        return [1 / z for z in (*chosen, jnp.sign(x), lax.round(x), lax.top_k(x, 8)[0])]

    check(fn, *pairs("float32"))


def test_an_index_too_large_for_int32_is_out_of_range():
    def fn(x, i):
        return [(x.at[i].get(mode=m), x.at[i].subtract(1, mode=m)) for m in ("fill", "clip")]

    check(fn, np.arange(4, dtype="f"), np.array([1, 2**31, 2**32 - 1], np.uint32))


def test_an_empty_axis_reduces_to_the_initial_value():
    def fn(x):
        return x.max(0, initial=-5), x.min(0, initial=5), x.sum(0), x.any(0), x.all(0), x.T @ x

    run = run_onnx(jaxseq.onnx.export(fn, np.ones((3, 2), np.int8)))
    empty = np.ones((0, 2), np.int8)
    assert [x.tolist() for x in run(empty)] == [x.tolist() for x in fn(empty)]


def test_a_long_sum_does_not_drift():
    run = run_onnx(jaxseq.onnx.export(lambda x: (x.sum(0), x.cumsum(0)[-1]), np.ones((3, 2), "f")))
    np.testing.assert_allclose(run(np.full((10**6, 2), 0.1, "f")), 1e5, rtol=1e-6)


def test_a_python_scalar_stays_weakly_typed():
    x = np.ones(2, np.float16)
    (y,) = run_onnx(jaxseq.onnx.export(lambda x, n: x * n, x, 2.0))((x, np.float32(3)))
    assert (y.dtype, y.tolist()) == (np.float16, [3, 3])


@pytest.mark.parametrize(
    ("fn", "dtype", "cause"),
    [
        (jnp.tan, "float64", "no `Tan` for float64"),
        (jnp.argmax, "uint64", "no `ArgMax` for uint64"),
        (jnp.negative, "complex64", "complex64"),
        (lambda x: x.astype(jnp.float8_e4m3fn), "float32", "float8_e4m3fn"),
        (lambda x: x.view(jnp.int32), "float32", "bits of float32"),
    ],
)
def test_a_dtype_that_the_runtime_lacks_is_refused(fn, dtype, cause):
    with jax.enable_x64(), pytest.raises(jaxseq.onnx.ExportError, match=cause):
        jaxseq.onnx.export(fn, np.ones(3, dtype))
