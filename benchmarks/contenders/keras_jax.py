"""Keras on JAX, on padded batches with a mask."""

import os
from typing import Any

import numpy as np

from benchmarks.contenders import in_jax
from benchmarks.workloads import Runner, Workload, mask_of

os.environ["KERAS_BACKEND"] = "jax"

import keras


def padded(workload: Workload, train: bool) -> Runner | None:
    if workload.kind == "decoder" or workload.dropout or workload.dtype != "float32":
        return None
    x = keras.Input((None, workload.width))
    mask = keras.Input((None,), dtype="bool")
    y = x
    for depth in range(workload.layers):
        y = (_recurrent if workload.recurrent else _encoder)(workload, depth, y, mask)
    model = keras.Model([x, mask], y)
    fixed = [variable.value for variable in model.non_trainable_variables]

    def apply(weights: Any, x: Any, mask: Any) -> Any:
        return model.stateless_call(weights, fixed, [x, mask])[0] * mask[..., None]

    batches = [(x, mask_of(lengths)) for x, lengths in workload.batches()]
    return in_jax.runner(
        workload, train, apply, [x.value for x in model.trainable_variables], batches
    )


def _recurrent(workload: Workload, depth: int, x: Any, mask: Any) -> Any:
    name, order = {
        "rnn": ("SimpleRNN", [0]),
        "lstm": ("LSTM", [0, 1, 2, 3]),
        "gru": ("GRU", [1, 0, 2]),
    }[workload.kind]
    layer = getattr(keras.layers, name)(workload.width, return_sequences=True)
    layer = keras.layers.Bidirectional(layer) if workload.bidirectional else layer
    y = layer(x, mask=None if workload.corpus == "full" else mask)
    weights = []

    def weight(name: str, *inputs: int) -> np.ndarray:
        gates = np.split(workload.weight(name, (len(order) * workload.width, *inputs)), len(order))
        return np.concatenate([gates[gate] for gate in order]).T

    for suffix in (f"l{depth}", f"l{depth}_reverse")[: workload.directions]:
        bias = weight(f"bias_ih_{suffix}")
        weights += [
            weight(f"weight_ih_{suffix}", x.shape[2]),
            weight(f"weight_hh_{suffix}", workload.width),
        ]
        weights.append(np.stack([bias, 0 * bias]) if name == "GRU" else bias)
    layer.set_weights(weights)
    return y


def _encoder(workload: Workload, depth: int, x: Any, mask: Any) -> Any:
    def weights(name: str, *shape: int) -> list[np.ndarray]:
        stem = f"layers.{depth}.{name}"
        return [
            workload.weight(stem + "weight", shape).T,
            workload.weight(stem + "bias", shape[:1]),
        ]

    def call(layer: Any, values: list[np.ndarray], *args: Any, **options: Any) -> Any:
        y = layer(*args, **options)
        layer.set_weights(
            [x.reshape(like.shape) for x, like in zip(values, layer.weights, strict=True)]
        )
        return y

    layers, width = keras.layers, workload.width
    thirds = zip(
        *(np.split(x, 3, axis=-1) for x in weights("self_attn.in_proj_", 3 * width, width)),
        strict=True,
    )
    heads = [x for pair in thirds for x in pair] + weights("self_attn.out_proj.", width, width)
    x += call(
        layers.MultiHeadAttention(4, width // 4), heads, x, x, attention_mask=mask[:, None, :]
    )
    x = call(layers.LayerNormalization(epsilon=1e-5), weights("norm1.", width), x)
    hidden = call(layers.Dense(4 * width, "relu"), weights("linear1.", 4 * width, width), x)
    x += call(layers.Dense(width), weights("linear2.", width, 4 * width), hidden)
    return call(layers.LayerNormalization(epsilon=1e-5), weights("norm2.", width), x)
