"""A user's models with every module of version 0.1.0 inside. They run on that version and today."""

import jax
import jax.numpy as jnp
import numpy as np
from flax import linen, nnx

import jaxseq

X = np.random.default_rng(0).normal(size=(2, 3, 4)).astype(np.float32)
LENGTHS = np.array([3, 2])
_DEEP = {"num_layers": 2, "dropout_rate": 0.5}
_SMALL = {"mlp_features": 3, "dropout_rate": 0.5}
OPTIONS = {
    "RNNCell": {},
    "LSTMCell": {"projection_features": 1},
    "GRUCell": {},
    "RNN": {"use_bias": False},
    "LSTM": {"bidirectional": True, "projection_features": 1},
    "GRU": _DEEP,
    "MultiHeadAttention": {"dropout_rate": 0.5, "num_key_heads": 1},
    "TransformerEncoderLayer": _SMALL,
    "TransformerDecoderLayer": _SMALL | {"use_bias": False},
    "TransformerEncoder": _SMALL | _DEEP | {"final_norm": True},
    "TransformerDecoder": _SMALL,
    "Transformer": _SMALL | {"num_encoder_layers": 1, "num_decoder_layers": 1},
}


def call(name, module):
    if name == "CRF":
        return module(X, np.array([[0, 3, 1], [2, 2, 0]]), LENGTHS)
    if name.endswith("Cell"):
        h, c = jnp.ones((2, 1)), jnp.ones((2, 2))
        return module(jaxseq.LSTMState(h, c) if name == "LSTMCell" else c, X[:, 0])[1]
    if name in ("RNN", "LSTM", "GRU"):
        return module(X, LENGTHS, deterministic=True)[0]
    inputs = (X, X[::-1]) if "Decoder" in name or name == "Transformer" else (X,)
    return module(*inputs, deterministic=True)


class NNXModel(nnx.Module):
    """Its own layers have names that the upgrade takes away from the library's."""

    def __init__(self, rngs):
        self.weights, self.expand = nnx.Linear(4, 4, rngs=rngs), nnx.Linear(4, 4, rngs=rngs)
        self.dropout = nnx.Dropout(0.5, rngs=rngs)
        parts = {
            name: getattr(jaxseq.nn, name)(4, 2, **x, rngs=rngs) for name, x in OPTIONS.items()
        }
        self.parts = nnx.Dict(parts | {"CRF": jaxseq.nn.CRF(4)})

    def __call__(self):
        outputs = {name: call(name, module) for name, module in self.parts.items()}
        return outputs | {"own": self.expand(self.weights(X))}


class LinenModel(linen.Module):
    @linen.compact
    def __call__(self):
        parts = {
            name: getattr(jaxseq.linen, name)(2, **x, name=name) for name, x in OPTIONS.items()
        }
        parts["CRF"] = jaxseq.linen.CRF(name="CRF")
        outputs = {name: call(name, module) for name, module in parts.items()}
        return outputs | {"own": linen.Dense(4, name="expand")(linen.Dense(4, name="weights")(X))}


def pure_weights():
    """One of each kind, from a fixed seed."""
    key = jax.random.key(7)
    return {
        "gru": jaxseq.init_gru(key, 4, 2, num_layers=2),
        "decoder": jaxseq.init_decoder(key, 4, 2, mlp_features=3, final_norm=True),
    }
