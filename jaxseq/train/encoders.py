"""The layers that every task's model shares. A call with `rngs` is a call in training."""

from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq import Ragged, nn, sinusoidal_encoding
from jaxseq.core.dropout import Noise
from jaxseq.train.config import Model


class Encoder(nnx.Module):
    """A BiLSTM, a BiGRU or a Transformer, from `in_features` to `config.features`.

    After a published encoder, which has done that work, it is only dropout.
    """

    def __init__(self, config: Model, in_features: int, num_layers: int, rngs: nnx.Rngs) -> None:
        self.dropout_rate = config.dropout_rate
        self.is_transformer = config.encoder == "transformer"
        self.out_features = in_features if config.pretrained else config.features
        self.layers: Any
        if config.pretrained:
            self.layers = None
            return
        if self.is_transformer:
            self.entry = nnx.Linear(in_features, config.features, rngs=rngs)
            self.layers = nn.TransformerEncoder(
                **transformer_options(config), num_layers=num_layers, rngs=rngs
            )
            return
        kind = nn.LSTM if config.encoder == "lstm" else nn.GRU
        self.layers = kind(
            in_features,
            config.features // 2,
            num_layers=num_layers,
            bidirectional=True,
            dropout_rate=self.dropout_rate,
            rngs=rngs,
        )

    def __call__(self, x: Ragged, rngs: nnx.Rngs | None) -> Ragged:
        x = self._drop(x, rngs)
        if self.layers is None:
            return x
        if self.is_transformer:
            return self.layers(with_positions(x.map(self.entry)), **mode(rngs))
        return self._drop(self.layers(x, **mode(rngs))[0], rngs)

    def _drop(self, x: Ragged, rngs: nnx.Rngs | None) -> Ragged:
        if rngs is None:
            return x
        noise = Noise.of("Encoder", self.dropout_rate, rngs.dropout())
        rows = x.flat_values
        return x.with_flat_values(noise.drop_rows(rows, jnp.arange(rows.shape[0])))


def drop_tokens(x: Ragged, rate: float, rngs: nnx.Rngs | None) -> Ragged:
    """In training, turns whole tokens into zeros at this rate."""
    if rngs is None or not rate:
        return x
    rows = x.flat_values
    dropped = jax.random.bernoulli(rngs.dropout(), rate, rows.shape[:1] + (1,) * (rows.ndim - 1))
    return x.with_flat_values(jnp.where(dropped, 0, rows))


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
