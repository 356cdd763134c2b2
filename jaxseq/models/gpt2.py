"""GPT-2."""

from collections.abc import Mapping
from functools import partial
from typing import ClassVar

import jax
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxseq import nn
from jaxseq.models.base import Head
from jaxseq.models.causal import CausalModel
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config
from jaxseq.models.layers import Table, dropout, has_own_output, set_dropout


class GPT2(CausalModel):
    """GPT-2, over a `Ragged` of token ids `[]`.

    Attributes:
        embed: The tokens' `nnx.Embed`.
        decoder: A causal `jaxseq.nn.TransformerEncoder`.
    """

    architectures: ClassVar = {"gpt2": {"base": "GPT2Model", "causal_lm": "GPT2LMHeadModel"}}

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, head, dtype, rngs)
        config.require("add_cross_attention", False)
        config.require("scale_attn_by_inverse_layer_idx", False)
        config.require("is_causal", True)
        features, self.max_length = config.get("n_embd", 768), config.get("n_positions", 1024)
        attention_rate, rate = config.get("attn_pdrop", 0.1), config.get("resid_pdrop", 0.1)
        table = partial(Table, features=features, dtype=dtype, rngs=rngs)
        self.embed = table(config["vocab_size"])
        self.embed_positions = table(self.max_length)
        self.embed_dropout = dropout(config.get("embd_pdrop", 0.1), rngs)
        self.decoder = nn.TransformerEncoder(
            features,
            config.get("n_head", 12),
            num_layers=config.get("n_layer", 12),
            mlp_features=config.get("n_inner"),
            activation=config.activation("activation_function", "gelu_new"),
            norm_first=True,
            final_norm=True,
            epsilon=config.get("layer_norm_epsilon", 1e-5),
            attention_scale=None if config.get("scale_attn_weights", True) else 1.0,
            is_causal=True,
            dropout_rate=max(rate, attention_rate),
            dtype=self.activation_dtype,
            param_dtype=dtype,
            rngs=rngs,
        )
        set_dropout(self.decoder, attention=attention_rate, residual=rate)
        self.lm_head = nnx.data(None if head == "base" else table(config["vocab_size"]))

    def _embed(self, ids: jax.Array, positions: jax.Array) -> jax.Array:
        return self.embed(ids) + self.embed_positions(positions)

    @property
    def _prefix(self) -> str:
        return "transformer."

    def _names(self) -> Mapping[str, str]:
        names = {"embed": "wte", "embed_positions": "wpe", "decoder.norm": "ln_f"}
        layers = {f"decoder.layers.{{}}.{x}": f"h.{{}}.{name}" for x, name in _LAYER.items()}
        return names | layers | {"lm_head": "lm_head"}

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        if not has_own_output(tensors, "lm_head.weight", "wte.weight", self.config):
            self.lm_head = None
        tensors = _transposed(tensors)
        for name in [x for x in tensors if ".c_attn." in x]:
            thirds = np.array_split(tensors.pop(name), 3)
            tensors |= dict(zip(_fused_names(name), thirds, strict=True))
        return tensors

    def _to_checkpoint(self, tensors: Tensors) -> Tensors:
        for name in [x.replace("[query]", "") for x in tensors if "[query]" in x]:
            tensors[name] = np.concatenate([tensors.pop(x) for x in _fused_names(name)])
        return self._prefixed(_transposed(tensors), "lm_head.")


def _transposed(tensors: Tensors) -> Tensors:
    """GPT-2 stores its kernels the other way round from PyTorch's projections."""
    return {name: x.T if ".c_" in name else x for name, x in tensors.items()}


def _fused_names(name: str) -> list[str]:
    """One tensor of the checkpoint holds these three."""
    return [name.replace("c_attn", f"c_attn[{part}]") for part in ("query", "key", "value")]


_LAYER = {
    "attention_norm": "ln_1",
    "attention.query": "attn.c_attn[query]",
    "attention.key": "attn.c_attn[key]",
    "attention.value": "attn.c_attn[value]",
    "attention.output": "attn.c_proj",
    "mlp_norm": "ln_2",
    "mlp.up": "mlp.c_fc",
    "mlp.down": "mlp.c_proj",
}
