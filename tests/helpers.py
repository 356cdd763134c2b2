"""Random inputs and comparisons that many tests share."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxseq import Ragged


def normal(seed, *shape, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def randomised(init, *args, scale=0.4, **options):
    """Weights from `init` with every leaf random, so that no bias is zero and no scale is one."""
    leaves, tree = jax.tree.flatten(
        jax.eval_shape(lambda: init(jax.random.key(0), *args, **options))
    )
    return tree.unflatten(scale * normal(i, *x.shape, dtype=x.dtype) for i, x in enumerate(leaves))


def live_mask(lengths, time):
    return np.arange(time)[None, :] < np.asarray(lengths, int)[:, None]


def fill_padding(padded, lengths, value=np.nan):
    padded = np.array(padded)
    padded[~live_mask(lengths, padded.shape[1])] = value
    return padded


def ragged(seed, lengths, *token, spare=0):
    """Random tokens, with NaN in the spare rows."""
    values = normal(seed, sum(lengths) + spare, *token)
    values[sum(lengths) :] = np.nan
    return Ragged(values, lengths, capacity=len(values))


def as_lists(x):
    return jax.tree.map(np.ndarray.tolist, x.to_list())


def assert_close(actual, expected, tolerance=2e-5):
    """Compares leaf by leaf, shapes too. NaN equals nothing."""
    actual, expected = jax.tree.leaves(actual), jax.tree.leaves(expected)
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected, strict=True):
        ours, theirs = np.asarray(ours, np.float64), np.asarray(theirs, np.float64)
        assert ours.shape == theirs.shape
        size = np.abs(theirs[np.isfinite(theirs)]).max(initial=1)
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=tolerance * size, equal_nan=False)


def assert_zero(tree):
    for leaf in jax.tree.leaves(tree):
        assert not np.asarray(leaf).any()


def score(tree):
    """A scalar that depends on every float entry, and that zeros add nothing to."""
    leaves = [leaf for leaf in jax.tree.leaves(tree) if jnp.issubdtype(leaf.dtype, jnp.floating)]
    return sum(jnp.sin(leaf).sum(dtype=jnp.promote_types(leaf.dtype, "float32")) for leaf in leaves)


def run_onnx(proto):
    """Returns a function from a pytree of inputs to a list of outputs."""
    import onnxruntime  # The quick tests run on a Python that it has no build for.

    session = onnxruntime.InferenceSession(proto.SerializeToString())
    names = [x.name for x in proto.graph.input]
    return lambda args: session.run(
        None, dict(zip(names, map(np.asarray, jax.tree.leaves(args)), strict=True))
    )
