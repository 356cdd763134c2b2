"""Builds the NNX counterpart of a live PyTorch module, part by part."""

import dataclasses
import sys
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx
from jax.nn.initializers import zeros

from jaxseq import nn
from jaxseq.interop.state import load_state_dict
from jaxseq.interop.stock import Part
from jaxseq.nn.parts import make_norm
from jaxseq.transformer.mlp import Activation


def from_torch(module: Any, *, rngs: nnx.Rngs | None = None) -> Any:
    """Converts a recurrent layer or cell, a `MultiheadAttention` or a Transformer module.

    The result has a copy of the weights, and keeps `batch_first` and each part's dropout rate and
    train or eval mode. It takes the same `[batch, time, features]` or `[time, batch, features]`.
    As in PyTorch, a decoder is causal only when its call says so. Masks are True to keep.

    Args:
        module: Made only of `torch.nn`'s own parts. A subclass may have its own `__init__`.
        rngs: Seeds the dropout.

    Raises:
        TypeError: The module, or a part of it, is of another class.
        ValueError: A part computes something else than its class does, for example through a hook.
    """
    part = Part(module)
    kind = part.kind(_BUILDERS)
    weights = dict(module.named_parameters(remove_duplicate=False))
    dtypes = (str(weight.dtype).removeprefix("torch.") for weight in weights.values())
    dtype = jnp.dtype(_only(part, "dtypes", dtypes))
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise ValueError("from_torch: float64 weights need `jax_enable_x64`, or `module.float()`.")
    ours = _BUILDERS[kind](_Builder(dtype, rngs or nnx.Rngs(0)), part, kind)
    return load_state_dict(ours, weights)


@dataclasses.dataclass(frozen=True)
class _Builder:
    """Makes modules of the right structure and options. Their weights are loaded afterwards."""

    dtype: jnp.dtype
    rngs: nnx.Rngs

    def make(self, kind: str, *sizes: int, **options: Any) -> Any:
        build = getattr(nn, kind)
        return build(*sizes, **options, param_dtype=self.dtype, kernel_init=zeros, rngs=self.rngs)

    def cell(self, part: Part, kind: str) -> Any:
        cell = part.module
        options = {"activation": cell.nonlinearity} if kind == "RNNCell" else {}
        use_bias = cell.bias_ih is not None
        return self.make(kind, cell.input_size, cell.hidden_size, use_bias=use_bias, **options)

    def recurrent(self, part: Part, kind: str) -> Any:
        rnn = part.module
        options: dict[str, Any] = {"projection_features": rnn.proj_size} if rnn.proj_size else {}
        if kind == "RNN":  # A call reads `mode`, and ignores a later change of `nonlinearity`.
            options["activation"] = rnn.mode.removeprefix("RNN_").lower()
        return self.make(
            kind,
            rnn.input_size,
            rnn.hidden_size,
            num_layers=rnn.num_layers,
            bidirectional=rnn.bidirectional,
            use_bias=rnn.bias,
            batch_first=rnn.batch_first,
            dropout_rate=rnn.dropout,
            deterministic=not rnn.training,
            **options,
        )

    def attention(self, part: Part, kind: str = "MultiheadAttention") -> Any:
        part.kind([kind])
        part.child("out_proj").kind(["Linear"])
        attention = part.module
        if attention.bias_k is not None or attention.add_zero_attn:
            raise part.refuse("it has `add_bias_kv` or `add_zero_attn`")
        return self.make(
            "MultiHeadAttention",
            attention.embed_dim,
            attention.num_heads,
            key_features=attention.kdim,
            value_features=attention.vdim,
            use_bias=attention.in_proj_bias is not None,
            batch_first=attention.batch_first,
            dropout_rate=attention.dropout,
            deterministic=not attention.training,
        )

    def norm(self, part: Part) -> Any:
        part.kind(["LayerNorm"])
        norm = part.module
        if norm.weight is None or len(norm.normalized_shape) != 1:
            raise part.refuse("a norm must have a weight, and cover the last axis alone")
        return make_norm(
            norm.normalized_shape[0],
            norm="layer",
            epsilon=norm.eps,
            use_bias=norm.bias is not None,
            param_dtype=self.dtype,
            rngs=self.rngs,
        )

    def mlp(self, layer: Part) -> Any:
        for name in ("linear1", "linear2"):
            layer.child(name).kind(["Linear"])
        up = layer.module.linear1
        return self.make(
            "MLP",
            up.in_features,
            mlp_features=up.out_features,
            activation=_activation(layer),
            use_bias=up.bias is not None,
            **_dropout(layer.child("dropout")),
        )

    def layer(self, part: Part, kind: str) -> Any:
        part.kind([kind])
        parts = {"attention": self.attention(part.child("self_attn"))}
        if kind == "TransformerDecoderLayer":
            parts["cross_attention"] = self.attention(part.child("multihead_attn"))
        batch_first = _only(part, "`batch_first`", (x.batch_first for x in parts.values()))
        parts["mlp"] = self.mlp(part)
        # PyTorch numbers the norm and the dropout of each of these blocks from 1.
        dropouts = [_dropout(part.child(f"dropout{n}")) for n in range(1, len(parts) + 1)]
        layer = self.shell(
            kind,
            part.module.self_attn.embed_dim,
            batch_first,
            norm_first=part.module.norm_first,
            **_only(part, "dropouts after its blocks", dropouts),
        )
        for number, (name, block) in enumerate(parts.items(), 1):
            setattr(layer, name, block)
            setattr(layer, f"{name}_norm", self.norm(part.child(f"norm{number}")))
        return layer

    def stack(self, part: Part, kind: str) -> Any:
        part.kind([kind])
        listed = part.child("layers")
        listed.kind(["ModuleList", "Sequential"])
        layers = [
            self.layer(Part(module, f"{listed.path}.{index}"), f"{kind}Layer")
            for index, module in enumerate(listed.module)
        ]
        stack = self.shell(kind, *_layout(part, layers))
        stack.layers = nnx.List(layers)
        if part.module.norm is not None:
            stack.norm = self.norm(part.child("norm"))
        return stack

    def transformer(self, part: Part, kind: str) -> Any:
        encoder = self.stack(part.child("encoder"), "TransformerEncoder")
        decoder = self.stack(part.child("decoder"), "TransformerDecoder")
        layout = _layout(part, [encoder, decoder])
        transformer = self.shell(kind, *layout, num_encoder_layers=1, num_decoder_layers=1)
        transformer.encoder, transformer.decoder = encoder, decoder
        return transformer

    def shell(self, kind: str, features: int, batch_first: bool, **options: Any) -> Any:
        """A Transformer module whose parts are all about to be replaced."""
        return self.make(kind, features, 1, batch_first=batch_first, is_causal=False, **options)


def _only[T](part: Part, what: str, values: Iterable[T]) -> T:
    found = list(values)
    if not found:
        raise part.refuse("it is empty")
    for other in found:
        if other != found[0]:
            raise part.refuse(f"it has differing {what}: {found[0]} and {other}")
    return found[0]


def _layout(part: Part, modules: Iterable[Any]) -> tuple[int, bool]:
    return _only(part, "widths or `batch_first`", ((x.in_features, x.batch_first) for x in modules))


def _dropout(part: Part) -> dict[str, Any]:
    rate = part.module.p if part.kind(["Dropout", "Identity"]) == "Dropout" else 0.0
    return {"dropout_rate": rate, "deterministic": not part.module.training}


def _activation(layer: Part) -> Activation:
    torch, part = sys.modules["torch"], layer.child("activation")
    functions = {getattr(torch.nn.functional, name): name for name in ("relu", "gelu", "silu")}
    name: Any
    if isinstance(part.module, torch.nn.Module):
        name = part.kind(["ReLU", "GELU", "SiLU"]).lower()
    elif (name := (functions | {torch.relu: "relu"}).get(part.module)) is None:
        raise part.refuse(f"{part.module} is not ReLU, GELU or SiLU")
    # An encoder layer's fused path, for inference, keeps the activation that it was built with.
    fused = [name, "relu", "gelu"][getattr(layer.module, "activation_relu_or_gelu", 0)]
    if fused != name:
        raise part.refuse(f"it is {name}, but PyTorch's inference would still run {fused}")
    return "gelu_tanh" if getattr(part.module, "approximate", None) == "tanh" else name


_BUILDERS: dict[str, Callable[[_Builder, Part, str], Any]] = {
    **dict.fromkeys(["RNNCell", "LSTMCell", "GRUCell"], _Builder.cell),
    **dict.fromkeys(["RNN", "LSTM", "GRU"], _Builder.recurrent),
    "MultiheadAttention": _Builder.attention,
    **dict.fromkeys(["TransformerEncoderLayer", "TransformerDecoderLayer"], _Builder.layer),
    **dict.fromkeys(["TransformerEncoder", "TransformerDecoder"], _Builder.stack),
    "Transformer": _Builder.transformer,
}
