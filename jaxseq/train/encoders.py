"""The layers that every task's model starts with. A call with `rngs` is a call in training."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq import nn
from jaxseq.attention.positions import sinusoidal_encoding
from jaxseq.core.dropout import Noise
from jaxseq.ragged.array import Ragged
from jaxseq.train.config import Model

_NORMAL = nnx.initializers.normal


class Embedder(nnx.Module):
    """Embeds tokens, joined by the final states of a BiLSTM over their characters if configured."""

    def __init__(self, config: Model, num_tokens: int, num_characters: int, rngs: nnx.Rngs) -> None:
        self.token_dropout_rate, width = config.token_dropout_rate, config.character_features
        self.out_features = config.embedding_features + width
        self.tokens = nnx.Embed(
            num_tokens, config.embedding_features, embedding_init=_NORMAL(0.3), rngs=rngs
        )
        if width:
            self.characters = nnx.Embed(
                num_characters, width // 2, embedding_init=_NORMAL(1.0), rngs=rngs
            )
            self.speller = nn.LSTM(width // 2, width // 2, bidirectional=True, rngs=rngs)

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        ids = inputs["tokens"]
        if rngs is not None and self.token_dropout_rate:  # This teaches the id of unknown tokens.
            unknown = jax.random.bernoulli(
                rngs.dropout(), self.token_dropout_rate, ids.flat_values.shape
            )
            ids = ids.with_flat_values(jnp.where(unknown, 0, ids.flat_values))
        x = ids.map(self.tokens)
        if "characters" not in inputs:
            return x
        _, state = self.speller(inputs["characters"].map(self.characters))
        return x.with_flat_values(jnp.concatenate([x.flat_values, *state.h], axis=1))


class Encoder(nnx.Module):
    """A BiLSTM, a BiGRU or a Transformer, from `in_features` to `config.features`."""

    def __init__(self, config: Model, in_features: int, num_layers: int, rngs: nnx.Rngs) -> None:
        self.dropout_rate = config.dropout_rate
        self.is_transformer = config.encoder == "transformer"
        self.layers: Any
        if self.is_transformer:
            self.entry = nnx.Linear(in_features, config.features, rngs=rngs)
            self.layers = nn.TransformerEncoder(
                **transformer_options(config), num_layers=num_layers, rngs=rngs
            )
            return
        kind = nn.LSTM if config.encoder == "lstm" else nn.GRU
        options = {
            "num_layers": num_layers,
            "bidirectional": True,
            "dropout_rate": self.dropout_rate,
        }
        self.layers = kind(in_features, config.features // 2, **options, rngs=rngs)

    def __call__(self, x: Ragged, rngs: nnx.Rngs | None) -> Ragged:
        x = self._drop(x, rngs)
        if self.is_transformer:
            return self.layers(with_positions(x.map(self.entry)), **mode(rngs))
        return self._drop(self.layers(x, **mode(rngs))[0], rngs)

    def _drop(self, x: Ragged, rngs: nnx.Rngs | None) -> Ragged:
        if rngs is None:
            return x
        noise = Noise.of("Encoder", self.dropout_rate, rngs.dropout())
        rows = x.flat_values
        return x.with_flat_values(noise.drop_rows(rows, jnp.arange(rows.shape[0])))


def transformer_options(config: Model) -> dict[str, Any]:
    """What the encoder and the decoder share."""
    names = "num_heads", "mlp_features", "dropout_rate"
    options = {"in_features": config.features, "norm_first": True, "final_norm": True}
    return options | {name: getattr(config, name) for name in names}


def with_positions(x: Ragged) -> Ragged:
    """Adds sinusoidal positions, which restart in each sequence."""
    positions = x.innermost.positions
    return x.map(lambda rows: rows + sinusoidal_encoding(positions, rows.shape[1]))


def mode(rngs: nnx.Rngs | None) -> dict[str, Any]:
    """The options that make a jaxseq module train, or not."""
    return {"deterministic": rngs is None, "rngs": rngs}
