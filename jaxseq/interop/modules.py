"""Builds the NNX counterpart of a live PyTorch module."""

import sys
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq import nn
from jaxseq.interop.state import load_state_dict

Options = dict[str, Any]


def from_torch(module: Any, *, rngs: nnx.Rngs | None = None) -> Any:
    """Converts a recurrent layer or cell, a `MultiheadAttention` or a Transformer module.

    The result keeps `batch_first`, the dropout rate and the train or eval mode, and takes the same
    `[batch, time, features]` or `[time, batch, features]`. `rngs` seeds its dropout. Its calls
    follow jaxseq's conventions: masks are True to keep, and a decoder is causal by default.
    """
    name = _stock_name(module, _READERS)
    dtypes = {str(weight.dtype).removeprefix("torch.") for weight in module.parameters()}
    dtype = jnp.dtype(_only("dtypes", dtypes))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("from_torch: float64 weights need `jax_enable_x64`, or `module.float()`.")
    build = getattr(nn, name.replace("Multihead", "MultiHead"))
    ours = build(**_READERS[name](module), param_dtype=dtype, rngs=rngs or nnx.Rngs(0))
    if not module.training:
        ours.eval()
    return load_state_dict(ours, module.state_dict())


def _stock_name(module: Any, allowed: Iterable[str]) -> str:
    """The name of a `torch.nn` class that computes what `module` does."""
    torch = sys.modules.get("torch")
    for name in allowed if torch else ():
        stock = getattr(torch.nn, name)  # type: ignore[union-attr]
        if isinstance(module, stock) and type(module).forward is stock.forward:
            return name
    raise TypeError(
        f"from_torch: expected torch.nn's {', '.join(allowed)}, with its own `forward`; "
        f"got {type(module).__name__}."
    )


def _only(what: str, values: Iterable[Any]) -> Any:
    first, *others = values
    for other in others:
        if other != first:
            raise ValueError(f"from_torch: cannot represent differing {what}: {first} and {other}.")
    return first


def _cell(module: Any) -> Options:
    options = {"in_features": module.input_size, "hidden_features": module.hidden_size}
    if hasattr(module, "nonlinearity"):
        options["activation"] = module.nonlinearity
    return options | {"use_bias": module.bias}


def _recurrent(module: Any) -> Options:
    options = _cell(module) | {"dropout_rate": module.dropout}
    if module.proj_size:
        options["projection_features"] = module.proj_size
    names = "num_layers", "bidirectional", "batch_first"
    return options | {name: getattr(module, name) for name in names}


def _heads(module: Any) -> Options:
    _stock_name(module, ["MultiheadAttention"])
    if module.bias_k is not None or module.add_zero_attn:
        raise ValueError("from_torch: cannot represent `add_bias_kv` or `add_zero_attn`.")
    return {
        "in_features": module.embed_dim,
        "num_heads": module.num_heads,
        "use_bias": module.in_proj_bias is not None,
        "dropout_rate": module.dropout,
        "batch_first": module.batch_first,
    }


def _attention(module: Any) -> Options:
    return _heads(module) | {"key_features": module.kdim, "value_features": module.vdim}


def _layer(module: Any) -> Options:
    _stock_name(module, ["TransformerEncoderLayer", "TransformerDecoderLayer"])
    parts = dict(module.named_children())
    options = _only("attentions", (_heads(x) for n, x in parts.items() if n.endswith("_attn")))
    rates = [getattr(x, "p", 0.0) for n, x in parts.items() if n.startswith("dropout")]
    return options | {
        "dropout_rate": _only("dropout rates", [options["dropout_rate"], *rates]),
        "epsilon": _only(
            "epsilons", (_epsilon(x) for n, x in parts.items() if n.startswith("norm"))
        ),
        "mlp_features": module.linear1.out_features,
        "activation": _activation(module.activation),
        "norm_first": module.norm_first,
    }


def _epsilon(norm: Any) -> float:
    _stock_name(norm, ["LayerNorm"])
    return norm.eps


_TANH_GELU = partial(jax.nn.gelu, approximate=True)


def _activation(activation: Any) -> Any:
    layers = sys.modules["torch"].nn
    if activation is layers.functional.relu or type(activation) is layers.ReLU:
        return "relu"
    if activation is layers.functional.gelu or type(activation) is layers.GELU:
        return _TANH_GELU if getattr(activation, "approximate", None) == "tanh" else "gelu"
    if activation is layers.functional.silu or type(activation) is layers.SiLU:
        return jax.nn.silu
    raise ValueError(f"from_torch: cannot represent the activation {activation}.")


def _stack(module: Any) -> Options:
    _stock_name(module, ["TransformerEncoder", "TransformerDecoder"])
    options = _only("layers", map(_layer, module.layers))
    if module.norm is not None:
        _only("epsilons", [options["epsilon"], _epsilon(module.norm)])
    return options | {"num_layers": len(module.layers), "final_norm": module.norm is not None}


def _transformer(module: Any) -> Options:
    encoder = _stack(module.encoder)
    decoder = _stack(module.decoder)
    depths = {
        "num_encoder_layers": encoder.pop("num_layers"),
        "num_decoder_layers": decoder.pop("num_layers"),
    }
    return _only("encoder and decoder options", [encoder, decoder]) | depths


_READERS: dict[str, Callable[[Any], Options]] = {
    **dict.fromkeys(["RNNCell", "LSTMCell", "GRUCell"], _cell),
    **dict.fromkeys(["RNN", "LSTM", "GRU"], _recurrent),
    "MultiheadAttention": _attention,
    **dict.fromkeys(["TransformerEncoderLayer", "TransformerDecoderLayer"], _layer),
    **dict.fromkeys(["TransformerEncoder", "TransformerDecoder"], _stack),
    "Transformer": _transformer,
}
