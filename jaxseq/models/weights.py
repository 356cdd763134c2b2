"""Moves weights between a model's sub-modules and PyTorch's names and layouts.

A family gives a table from the path of each sub-module to the name of its counterpart, with `{}`
for a layer's number. The table may also name a single weight.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from jaxseq.models.checkpoint import Tensors

_PYTORCH_NAMES = {"kernel": "weight", "scale": "weight", "embedding": "weight", "bias": "bias"}
_NUMBER = re.compile(r"(?<=\.)\d+\b")


def load_weights(
    model: nnx.Module, names: Mapping[str, str], tensors: Tensors, drawn: Collection[str] = ()
) -> None:
    """Fills every weight, but for those of the sub-modules `drawn`. It uses up `tensors`."""
    weights = {
        path: (_name_of(path, names), weight)
        for path, weight in _nodes(model, nnx.Param).items()
        if path.split(".")[0] not in drawn
    }
    if missing := [name for name, _ in weights.values() if name not in tensors]:
        more = f", and {len(missing) - 5} more" if len(missing) > 5 else ""
        raise ValueError(f"The checkpoint lacks the weights {', '.join(missing[:5])}{more}.")
    for path, (name, weight) in weights.items():
        tensor, wanted = tensors.pop(name), weight.get_value()
        shape = wanted.shape[::-1] if _is_kernel(path) else wanted.shape
        if tensor.shape != shape or not jnp.issubdtype(tensor.dtype, jnp.floating):
            raise ValueError(
                f"By config.json, the weight {name} is floats {list(shape)}, but the checkpoint "
                f"has {tensor.dtype} {list(tensor.shape)}."
            )
        tensor = tensor.T if _is_kernel(path) else tensor
        weight.set_value(jax.device_put(np.ascontiguousarray(tensor, wanted.dtype)))


def read_weights(model: nnx.Module, names: Mapping[str, str], outline: Outline) -> Tensors:
    """The inverse of `load_weights`. LoRA is merged in, and any other new part is refused."""
    model = nnx.recursive_map(_merge_lora, model)
    if changed := Outline.of(model).parts ^ outline.parts:
        path = min(path for path, _ in changed)
        raise TypeError(
            f"save_pretrained: `{path}` is not what config.json describes, so Transformers could "
            "not load it. Only LoRA is merged. Save `nnx.state(model)` instead."
        )
    weights = {path: np.asarray(x.get_value()) for path, x in _nodes(model, nnx.Param).items()}
    return {_name_of(path, names): x.T if _is_kernel(path) else x for path, x in weights.items()}


@dataclasses.dataclass(frozen=True, repr=False)
class Outline:
    """The type of each sub-module of a model and the shape of each weight, by path."""

    parts: frozenset[tuple[str, object]]

    @classmethod
    def of(cls, model: nnx.Module) -> Outline:
        shapes = ((path, x.get_value().shape) for path, x in _nodes(model, nnx.Param).items())
        types = ((path, type(x)) for path, x in _nodes(model, nnx.Module).items())
        return cls(frozenset([*shapes, *types]))


def _merge_lora(path: object, node: Any) -> Any:
    if type(node) is nnx.LoRA and type(node.base_module) is nnx.Linear:
        linear, lora = node.base_module, node
    elif type(node) is nnx.LoRALinear:
        linear, lora = node, node.lora
    else:
        return node
    kernel = linear.kernel[...]
    update = jnp.dot(lora.lora_a[...], lora.lora_b[...], precision="highest")
    merged = nnx.eval_shape(lambda: nnx.Linear(*kernel.shape, rngs=nnx.Rngs(0)))
    merged.kernel, merged.bias = nnx.Param((kernel + update).astype(kernel.dtype)), linear.bias
    return merged


def _nodes(model: nnx.Module, kind: type) -> dict[str, Any]:
    found = ((path, node) for path, node in nnx.iter_graph(model) if isinstance(node, kind))
    return {".".join(map(str, path)): node for path, node in found}


def _name_of(path: str, names: Mapping[str, str]) -> str:
    pattern, numbers = _NUMBER.sub("{}", path), _NUMBER.findall(path)
    if pattern in names:
        return names[pattern].format(*numbers)
    module, _, weight = pattern.rpartition(".")
    return f"{names[module].format(*numbers)}.{_PYTORCH_NAMES[weight]}"


def _is_kernel(path: str) -> bool:
    """PyTorch's kernels, of projections and of 1-D convolutions, have Flax's axes in reverse."""
    return path.endswith(".kernel")
