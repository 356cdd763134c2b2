"""Where each of our weights lies in a PyTorch state dict, and back."""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from jaxseq.attention.projections import AttentionParams
from jaxseq.core.parts import Linear, Norm
from jaxseq.recurrent.cells import CellParams, GRUParams
from jaxseq.recurrent.layers import RecurrentParams
from jaxseq.transformer.mlp import MLPParams
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams

type State = dict[str, np.ndarray]


def to_state(params: Any, name: str = "{}") -> State:
    """Spells out `params` as PyTorch would. `name` is a pattern for the keys."""
    if isinstance(params, CellParams):
        state = _cell_to_state(params)
    elif isinstance(params, AttentionParams):
        state = _attention_to_state(params)
    elif isinstance(params, Linear):
        state = {"weight": params.kernel.T, "bias": params.bias}
    elif isinstance(params, Norm):
        if params.kind != "layer":
            raise _no_place_for(f"`norm={params.kind!r}`")
        state = {"weight": params.scale, "bias": params.bias}
    else:
        state = {key: x for part in _parts(params) for key, x in to_state(*part).items()}
    return {name.format(key): x for key, x in state.items() if x is not None}


def from_state(like: Any, state: State, name: str = "{}") -> list[np.ndarray]:
    """The leaves of weights like `like`, in order, from a state with the keys of `to_state`."""

    def get(*keys: str) -> list[Any]:
        return [state.get(name.format(key)) for key in keys]

    if isinstance(like, CellParams):
        leaves = _cell_from_state(like, *get("weight_ih", "weight_hh", "bias_ih", "bias_hh"))
        leaves += [None if x is None else x.T for x in get("weight_hr")]
    elif isinstance(like, AttentionParams):
        packed, bias, *kernels = get("in_proj_weight", "in_proj_bias", *_SEPARATE)
        kernels = kernels if packed is None else np.split(packed, 3)
        biases = [None] * 3 if bias is None else np.split(bias, 3)
        leaves = [x for k, b in zip(kernels, biases, strict=True) for x in (k.T, b)]
        leaves += from_state(like.output, state, name.format("out_proj.{}"))
    elif isinstance(like, Linear | Norm):
        weight, bias = get("weight", "bias")
        leaves = [weight.T, bias]
    else:
        leaves = [x for part, n in _parts(like) for x in from_state(part, state, name.format(n))]
    return [leaf for leaf in leaves if leaf is not None]


_SEPARATE = "q_proj_weight", "k_proj_weight", "v_proj_weight"


def _parts(params: Any) -> Iterator[tuple[Any, str]]:
    """The children of `params` in the order of their leaves, each with a pattern for its keys."""
    if isinstance(params, RecurrentParams):
        _check_alike([cell for cells in params.layers for cell in cells])
        for depth, cells in enumerate(params.layers):
            yield from zip(cells, (f"{{}}_l{depth}", f"{{}}_l{depth}_reverse"), strict=False)
        return
    named: dict[str, Any]
    if isinstance(params, LayerParams):
        if not isinstance(params.mlp, MLPParams):
            raise _no_place_for(f"a {type(params.mlp).__name__} as the MLP")
        if params.mlp.gate is not None:
            raise _no_place_for("`gated_mlp`")
        named = {"self_attn": params.attention, "norm1": params.attention_norm}
        if params.cross_attention is not None:
            named |= {
                "multihead_attn": params.cross_attention,
                "norm2": params.cross_attention_norm,
            }
        last = "norm3" if "norm2" in named else "norm2"
        named |= {"linear1": params.mlp.up, "linear2": params.mlp.down, last: params.mlp_norm}
    elif isinstance(params, StackParams):
        named = {f"layers.{i}": layer for i, layer in enumerate(params.layers)} | {
            "norm": params.norm
        }
    elif isinstance(params, TransformerParams):
        named = {"encoder": params.encoder, "decoder": params.decoder}
    else:
        raise TypeError(f"PyTorch has no counterpart of {type(params).__name__}.")
    for name, part in named.items():
        if part is None:
            continue
        if name.startswith(("norm", "linear")) and isinstance(part, Norm) != ("norm" in name):
            raise _no_place_for(f"a {type(part).__name__} as `{name}`")
        yield part, name + ".{}"


def _no_place_for(what: str) -> ValueError:
    return ValueError(
        f"PyTorch's layers have no place for {what}. Use `nnx.state` for the weights."
    )


def _check_alike(cells: list[CellParams]) -> None:
    """PyTorch has one kind of cell, one size and one activation for a whole stack."""
    if len({(jax.tree.structure(cell), cell.recurrent_kernel.shape) for cell in cells}) > 1:
        raise _no_place_for("cells that differ within a stack")


def _cell_to_state(cell: CellParams) -> dict[str, Any]:
    """We keep the sum of PyTorch's two biases, apart from the GRU's `b_hn`."""
    recurrent_bias = None if cell.bias is None else np.zeros_like(cell.bias)
    if isinstance(cell, GRUParams) and recurrent_bias is not None:
        recurrent_bias[-cell.hidden_features :] = cell.candidate_bias
    projection = getattr(cell, "projection_kernel", None)
    return {
        "weight_ih": cell.input_kernel.T,
        "weight_hh": cell.recurrent_kernel.T,
        "bias_ih": cell.bias,
        "bias_hh": recurrent_bias,
        "weight_hr": None if projection is None else projection.T,
    }


def _cell_from_state(like: CellParams, w_ih: Any, w_hh: Any, b_ih: Any, b_hh: Any) -> list[Any]:
    if b_ih is None:
        return [w_ih.T, w_hh.T]
    if not isinstance(like, GRUParams):
        return [w_ih.T, w_hh.T, b_ih + b_hh]
    at = 2 * like.hidden_features
    return [w_ih.T, w_hh.T, np.concatenate([b_ih[:at] + b_hh[:at], b_ih[at:]]), b_hh[at:]]


def _attention_to_state(params: AttentionParams) -> dict[str, Any]:
    inputs: list[Any] = [params.query, params.key, params.value]
    _check_attention(params, [*inputs, params.output])
    features = params.query.shape[0]
    state: dict[str, Any] = dict(
        zip(_SEPARATE, (linear.kernel.T for linear in inputs), strict=True)
    )
    if all(linear.kernel.shape[0] == features for linear in inputs):
        state = {"in_proj_weight": np.concatenate(list(state.values()))}
    if inputs[0].bias is not None:
        state["in_proj_bias"] = np.concatenate([linear.bias for linear in inputs])
    return state | to_state(params.output, "out_proj.{}")


def _check_attention(params: AttentionParams, projections: list[Any]) -> None:
    if not all(isinstance(x, Linear) for x in projections):
        raise _no_place_for("a projection that is not linear")
    if len({x.bias is None for x in projections}) > 1:
        raise _no_place_for("biases on only some of an attention's projections")
    if any(x.shape[1] != params.query.shape[0] for x in projections):
        raise _no_place_for("`num_key_heads` or `head_features`")
    # Every option but the number of heads must be at its default, those added later included.
    for field in dataclasses.fields(params):
        value = getattr(params, field.name)
        if field.default is dataclasses.MISSING or value == field.default:
            continue
        if field.name != "attention_scale" or not math.isclose(value, params.head_features**-0.5):
            raise _no_place_for(f"`{field.name}`")
