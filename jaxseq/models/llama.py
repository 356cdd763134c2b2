"""Llama, and the models that share its architecture, such as SmolLM2."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxseq import nn
from jaxseq.models.base import Head
from jaxseq.models.causal import CausalModel
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config
from jaxseq.models.layers import Table, dropout, has_own_output, set_dropout


class Llama(CausalModel):
    """Llama, over a `Ragged` of token ids `[]`. Its positions are rotary, so it has no limit.

    Attributes:
        embed: The tokens' `nnx.Embed`.
        decoder: A causal `jaxseq.nn.TransformerEncoder`.
    """

    architectures: ClassVar = {"llama": {"base": "LlamaModel", "causal_lm": "LlamaForCausalLM"}}

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, head, dtype, rngs)
        config.require("is_causal", True)
        config.require("rope_interleaved", False)
        features, heads = config.get("hidden_size", 4096), config.get("num_attention_heads", 32)
        head_features = config.get("head_dim", features // heads)
        attention_bias, mlp_bias = config.get("attention_bias"), config.get("mlp_bias")
        table = partial(Table, config["vocab_size"], features, dtype, rngs)
        self.embed = table(padding=config.get("pad_token_id"))
        self.embed_dropout = dropout(0.0, rngs)
        self.decoder = nn.TransformerEncoder(
            features,
            heads,
            num_layers=config.get("num_hidden_layers", 32),
            num_key_heads=config.get("num_key_value_heads"),
            head_features=head_features,
            rotary_frequencies=_frequencies(config, head_features).tolist(),
            mlp_features=config.get("intermediate_size", 11008),
            activation=config.activation("hidden_act", "silu"),
            gated_mlp=True,
            norm="rms",
            norm_first=True,
            final_norm=True,
            epsilon=config.get("rms_norm_eps", 1e-6),
            use_bias=bool(attention_bias or mlp_bias),
            is_causal=True,
            dropout_rate=(rate := config.get("attention_dropout", 0.0)),
            dtype=self.activation_dtype,
            param_dtype=dtype,
            rngs=rngs,
        )
        set_dropout(self.decoder, attention=rate, residual=0.0)
        for layer in self.decoder.layers:
            if bool(attention_bias) != bool(mlp_bias):
                _remove_biases(layer.mlp if attention_bias else layer.attention)
        self.lm_head = nnx.data(None if head == "base" else table())

    @property
    def _prefix(self) -> str:
        return "model."

    def _names(self) -> Mapping[str, str]:
        layers = {f"decoder.layers.{{}}.{x}": f"layers.{{}}.{name}" for x, name in _LAYER.items()}
        return layers | {"embed": "embed_tokens", "decoder.norm": "norm", "lm_head": "lm_head"}

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        tables = "lm_head.weight", "embed_tokens.weight"
        if not has_own_output(tensors, *tables, self.config, tied=False):
            self.lm_head = None
        return tensors

    def _to_checkpoint(self, tensors: Tensors) -> Tensors:
        return self._prefixed(tensors, "lm_head.")


def _frequencies(config: Config, head_features: int) -> np.ndarray:
    """The radians by which each pair of a head's features turns from one position to the next."""
    given = config.get("rope_scaling") or config.get("rope_parameters", {})
    rope = Config({**config, "rope_type": given.get("type"), **given})
    rope.require("partial_rotary_factor", 1.0)
    kind = rope.require("rope_type", "default", "linear", "llama3")
    plain = float(rope.get("rope_theta", 10_000)) ** -(
        np.arange(0, head_features, 2) / head_features
    )
    if kind != "llama3":
        return plain if kind == "default" else plain / rope["factor"]
    # Pairs that turn often within the first context keep their pace, and slow ones slow down.
    context = rope.get("original_max_position_embeddings") or rope["max_position_embeddings"]
    turns, limits = (
        context * plain / (2 * np.pi),
        [rope["low_freq_factor"], rope["high_freq_factor"]],
    )
    return plain * np.interp(turns, limits, [1 / rope["factor"], 1])


def _remove_biases(module: nnx.Module) -> None:
    for _, child in nnx.iter_children(module):
        if isinstance(child, nnx.Linear):
            child.use_bias, child.bias = False, None


_LAYER = {
    "attention_norm": "input_layernorm",
    "attention.query": "self_attn.q_proj",
    "attention.key": "self_attn.k_proj",
    "attention.value": "self_attn.v_proj",
    "attention.output": "self_attn.o_proj",
    "mlp_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.gate_proj",
    "mlp.up": "mlp.up_proj",
    "mlp.down": "mlp.down_proj",
}
