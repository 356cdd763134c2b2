"""The parts of Transformer layers and stacks, as trees."""

import dataclasses
from collections.abc import Mapping
from typing import Any, get_args

import jax

from jaxseq.attention.projections import AttentionParams
from jaxseq.core.checks import check_choice
from jaxseq.core.dropout import Noise
from jaxseq.core.parts import NormKind, Swapped, TokenWise


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class LayerParams:
    """One Transformer layer of `[..., features]`. Only a decoder's has cross-attention."""

    attention: AttentionParams | Swapped
    attention_norm: TokenWise
    cross_attention: AttentionParams | Swapped | None
    cross_attention_norm: TokenWise | None
    mlp: TokenWise
    mlp_norm: TokenWise
    norm_first: bool = dataclasses.field(metadata={"static": True})
    dropout: Noise = dataclasses.field(default_factory=Noise, repr=False)
    """Of what attention and the MLP add to their input. It is empty, except during a call."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class StackParams:
    """Transformer layers of `[..., features]`, and perhaps a final norm."""

    layers: tuple[LayerParams | Swapped, ...]
    norm: TokenWise | None = None


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class TransformerParams:
    """An encoder and a decoder, both of `[..., features]`."""

    encoder: StackParams
    decoder: StackParams


def check_norm(caller: str, norm: NormKind, epsilon: float) -> None:
    """Checks the options of a norm."""
    check_choice(caller, "norm", norm, get_args(NormKind.__value__))
    if not epsilon > 0:
        raise ValueError(f"{caller}: `epsilon` must be positive, got {epsilon}.")


def without_rotary(options: Mapping[str, Any]) -> dict[str, Any]:
    """The options of cross-attention, whose queries and keys share no positions."""
    return {name: value for name, value in options.items() if not name.startswith("rotary_")}
