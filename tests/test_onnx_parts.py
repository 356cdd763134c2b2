"""Modules with today's options and with parts swapped in export what they compute."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

import jaxseq
from jaxseq import Ragged
from jaxseq.onnx import ExportError, export
from tests.helpers import normal, ragged, run_onnx
from tests.test_onnx import check
from tests.test_onnx_models import with_random_weights

BATCH, TIME, ROWS = jax.export.symbolic_shape("batch, time, rows")
LENGTHS = jax.ShapeDtypeStruct((BATCH,), "int32")
PADDED = jax.ShapeDtypeStruct((BATCH, TIME, 4), "float32"), LENGTHS
FLAT = jax.tree.structure(ragged(0, [1], 4)).unflatten(
    [jax.ShapeDtypeStruct((ROWS, 4), "float32"), LENGTHS]
)
PADDED_BATCH = normal(0, 3, 5, 4), np.int32([5, 0, 2])


def encoder(**options):
    zeros = nnx.initializers.zeros
    return jaxseq.nn.TransformerEncoder(
        4, 2, mlp_features=6, kernel_init=zeros, **options, rngs=nnx.Rngs(0)
    )


class Experts(nnx.Module):
    def __init__(self):
        self.router, self.kernels = nnx.Param(jnp.zeros((4, 3))), nnx.Param(jnp.zeros((3, 4, 4)))
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        chosen = self.kernels[...][jnp.argmax(x @ self.router[...], axis=1)]
        return self.dropout(jnp.einsum("ri,rio->ro", x, chosen))


def test_rms_norm_a_gated_mlp_and_a_score_mod():
    model = with_random_weights(encoder(norm="rms", gated_mlp=True, activation="silu"))
    table = jnp.asarray(normal(1, 2, 3))

    def relative(score, head, query, key):
        biased = 3 * jnp.tanh(score / 3) + table[head, jnp.clip(query - key + 1, 0, 2)]
        return jnp.where(query - key > 2, -jnp.inf, biased)

    check(lambda x: model(x, score_mod=relative), [FLAT], [ragged(0, [6, 0, 2], 4, spare=2)])


def test_lora_and_a_users_mlp():
    model = encoder()
    attention = model.layers[0].attention
    attention.query = nnx.LoRA(4, 2, 4, base_module=attention.query, rngs=nnx.Rngs(0))
    model.layers[0].mlp = Experts()
    with pytest.raises(ExportError, match=r"(?s)eval.*layers\.0\.mlp"):
        export(with_random_weights(model), *PADDED)
    model.eval()
    kinds = check(lambda x, n: model(x, n), PADDED, PADDED_BATCH, tolerance=1e-4)
    assert (kinds.count("LayerNormalization"), kinds.count("Softmax")) == (2, 1)


def test_a_users_cell():
    gru = jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0))
    gru.layers[0][0] = nnx.GRUCell(4, 3, rngs=nnx.Rngs(0))
    assert "Loop" in check(lambda x, n: gru(x, n), PADDED, PADDED_BATCH)


def test_a_linen_module():
    model = jaxseq.linen.TransformerEncoderLayer(2, mlp_features=6, norm="rms")
    shapes = jax.eval_shape(model.init, jax.random.key(0), *PADDED_BATCH)
    variables = jax.tree.map(lambda x: normal(x.size, *x.shape), shapes)
    check(lambda x, n: model.apply(variables, x, n), PADDED, PADDED_BATCH, tolerance=1e-4)


def test_a_function_that_mixes_rows_is_refused_as_it_is_outside_an_export():
    with pytest.raises(ValueError, match="mixes rows"):
        export(lambda x: x.map(lambda rows: rows.cumsum(0)), FLAT)


def test_a_bound_on_the_lengths_is_kept():
    x = Ragged(normal(0, 7, 4), [3, 4], max_length=5)
    check(lambda x: (2 * x).to_padded(), [x], [Ragged(normal(1, 9, 4), [5, 0, 4], max_length=5)])


def test_a_complex_linear_scan():
    decay = np.exp(-0.1 + 1j * np.arange(4)).astype(np.complex64)

    def fn(x, lengths):
        h, final = jaxseq.linear_scan(decay[None, None] + 0 * x, x * (1 + 2j), lengths=lengths)
        return h.real, final.imag

    check(fn, PADDED, PADDED_BATCH)


def test_vmap_and_grad_around_a_layer():
    gru = jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0))

    def saliency(x, lengths):
        slope = jax.grad(lambda x: jnp.sin(gru(x, lengths)[0]).sum())
        return jax.vmap(slope)(jnp.stack([x, 2 * x]))

    check(saliency, PADDED, PADDED_BATCH)


def test_bad_lengths_give_nan():
    run = run_onnx(export(jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0)), *PADDED))
    for lengths in ([5, -1, 2], [6, 0, 2]):
        assert all(np.isnan(y).all() for y in run((PADDED_BATCH[0], np.int32(lengths))))
