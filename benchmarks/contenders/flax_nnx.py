"""Flax NNX, on padded batches."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from benchmarks.contenders import in_jax
from benchmarks.workloads import Runner, Workload


def padded(workload: Workload, train: bool) -> Runner | None:
    if workload.kind == "decoder" or workload.dropout or workload.dtype != "float32":
        return None
    layer = _Recurrent if workload.recurrent else _Encoder
    graph, weights, rest = nnx.split(
        nnx.List([layer(workload, i) for i in range(workload.layers)]), nnx.Param, ...
    )

    def apply(weights: Any, x: jax.Array, lengths: jax.Array) -> jax.Array:
        mask = jnp.arange(x.shape[1]) < lengths[:, None]
        for layer in nnx.merge(graph, weights, rest, copy=True):
            x = layer(x, lengths, mask)
        return x * mask[..., None]

    return in_jax.runner(workload, train, apply, weights, workload.batches())


def _load(linear: Any, kernel: np.ndarray, bias: np.ndarray | None = None) -> None:
    linear.kernel[...] = kernel.T.reshape(linear.kernel.shape)
    if linear.bias is not None:
        linear.bias[...] = (
            jnp.zeros(linear.bias.shape) if bias is None else bias.reshape(linear.bias.shape)
        )


class _Recurrent(nnx.Module):
    def __init__(self, workload: Workload, depth: int) -> None:
        kind = {"rnn": nnx.SimpleCell, "lstm": nnx.OptimizedLSTMCell, "gru": nnx.GRUCell}[
            workload.kind
        ]
        width = workload.width
        features = workload.width * (workload.directions if depth else 1)
        self.directions = nnx.List()
        for suffix in (f"l{depth}", f"l{depth}_reverse")[: workload.directions]:
            cell = kind(features, width, rngs=nnx.Rngs(0))
            gates = cell.dense_i.kernel.shape[1]
            bias = workload.weight(f"bias_ih_{suffix}", (gates,))
            _load(cell.dense_i, workload.weight(f"weight_ih_{suffix}", (gates, features)), bias)
            _load(
                cell.dense_h,
                workload.weight(f"weight_hh_{suffix}", (gates, width)),
                bias if cell.dense_i.bias is None else None,
            )
            self.directions.append(nnx.RNN(cell, reverse="reverse" in suffix, keep_order=True))

    def __call__(self, x: jax.Array, lengths: jax.Array, mask: jax.Array) -> jax.Array:
        return jnp.concatenate([rnn(x, seq_lengths=lengths) for rnn in self.directions], axis=2)


class _Encoder(nnx.Module):
    def __init__(self, workload: Workload, depth: int) -> None:
        def weights(name: str, *shape: int) -> tuple[np.ndarray, np.ndarray]:
            stem = f"layers.{depth}.{name}"
            return workload.weight(stem + "weight", shape), workload.weight(
                stem + "bias", shape[:1]
            )

        width, rngs = workload.width, nnx.Rngs(0)
        self.attention = heads = nnx.MultiHeadAttention(4, width, decode=False, rngs=rngs)
        self.expand = nnx.Linear(width, 4 * width, rngs=rngs)
        self.contract = nnx.Linear(4 * width, width, rngs=rngs)
        self.norms = nnx.List(nnx.LayerNorm(width, epsilon=1e-5, rngs=rngs) for _ in range(2))
        thirds = (np.split(x, 3) for x in weights("self_attn.in_proj_", 3 * width, width))
        for parts in zip((heads.query, heads.key, heads.value), *thirds, strict=True):
            _load(*parts)
        _load(heads.out, *weights("self_attn.out_proj.", width, width))
        _load(self.expand, *weights("linear1.", 4 * width, width))
        _load(self.contract, *weights("linear2.", width, 4 * width))
        for number, norm in enumerate(self.norms, 1):
            norm.scale[...], norm.bias[...] = map(jnp.asarray, weights(f"norm{number}.", width))

    def __call__(self, x: jax.Array, lengths: jax.Array, mask: jax.Array) -> jax.Array:
        x = self.norms[0](x + self.attention(x, mask=mask[:, None, None, :]))
        return self.norms[1](x + self.contract(jax.nn.relu(self.expand(x))))
