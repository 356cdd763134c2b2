"""State dicts with PyTorch's keys and shapes, in memory or in files."""

import io
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors.numpy
from flax import nnx

from jaxseq.core.files import write_whole
from jaxseq.interop.names import State, from_state, to_state


def state_dict(model: Any) -> State:
    """Returns the weights of an NNX module or a pure function, with PyTorch's keys and shapes.

    Kernels are `[out, in]`. A recurrent bias is all in `bias_ih`, apart from the GRU's `b_hn`.
    """
    state = to_state(jax.tree.map(np.asarray, _params(model)))
    # Safetensors writes the memory of a transposed array as if it were not.
    return {key: np.array(x, order="C") for key, x in state.items()}


def save_state_dict(model: Any, path: str | os.PathLike[str]) -> None:
    """Writes `state_dict(model)`, kernels as `[out, in]`, to a `.safetensors` or `.npz` file."""
    state: Any = state_dict(model)
    if _suffix(path) == ".safetensors":
        content = safetensors.numpy.save(state)
    elif any(x.dtype == jnp.bfloat16 for x in state.values()):
        raise ValueError(f"{path}: `.npz` cannot hold bfloat16; use `.safetensors`.")
    else:
        np.savez(archive := io.BytesIO(), **state)
        content = archive.getvalue()
    write_whole(Path(path), content)


def load_state_dict[T](
    model: T, state: Mapping[str, Any] | str | os.PathLike[str], *, prefix: str = ""
) -> T:
    """Loads PyTorch weights, whose kernels are `[out, in]`. Nothing changes unless all of them fit.

    Args:
        model: An NNX module, which is updated in place, or the weights of a pure function.
        state: Arrays or tensors by PyTorch's keys, or a `.safetensors` or `.npz` file of them.
        prefix: Reads only the keys that start with it, such as `"encoder.lstm."`.

    Returns:
        The module, or new weights in the dtype of the old.

    Example:
        >>> first, second = (jaxseq.nn.GRU(3, 4, rngs=nnx.Rngs(seed)) for seed in (0, 1))
        >>> state = jaxseq.interop.state_dict(first)
        >>> second = jaxseq.interop.load_state_dict(second, state)
        >>> list(state)
        ['weight_ih_l0', 'weight_hh_l0', 'bias_ih_l0', 'bias_hh_l0']
    """
    state = state if isinstance(state, Mapping) else _read(state)
    given = {key: _as_numpy(key, x) for key, x in state.items() if key.startswith(prefix)}
    like = jax.tree.map(np.asarray, _params(model))
    _check({prefix + key: x for key, x in to_state(like).items()}, given)
    old, tree = jax.tree.flatten(like)
    new = from_state(like, {k.removeprefix(prefix): x for k, x in given.items()})
    params = jax.tree.unflatten(
        tree, [_round(x, was.dtype) for x, was in zip(new, old, strict=True)]
    )
    if not isinstance(model, nnx.Module):
        return params
    model.assign(params)  # type: ignore[attr-defined]  # `_params` has checked for it.
    return model


def _params(model: Any) -> Any:
    is_module = isinstance(model, nnx.Module)
    if is_module and not hasattr(type(model), "assign"):
        raise TypeError(
            f"PyTorch has no counterpart of {type(model).__name__}. "
            "Pass each of jaxseq's layers in it, with its `prefix` when loading."
        )
    return model.params if is_module else model


def _suffix(path: str | os.PathLike[str]) -> str:
    if (suffix := Path(path).suffix.lower()) not in (".safetensors", ".npz"):
        raise ValueError(
            f"{path}: weights must be in a `.safetensors` or `.npz` file. PyTorch's own files are "
            "pickles, which can run code; convert one with `safetensors.torch.save_file`."
        )
    return suffix


def _read(path: str | os.PathLike[str]) -> State:
    if _suffix(path) == ".safetensors":
        return safetensors.numpy.load_file(path)
    with np.load(path, allow_pickle=False) as archive:
        return dict(archive)


def _as_numpy(key: str, x: Any) -> np.ndarray:
    """In float64, where the sum of two biases is exact enough for any dtype."""
    if hasattr(x, "detach"):
        x = x.detach().cpu()
        x = x.double() if x.is_floating_point() else x
    x = np.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):  # Quantised weights mean nothing without a scale.
        raise ValueError(f"load_state_dict: `{key}` must hold floats, got {x.dtype}.")
    return x.astype(np.float64)


def _round(weight: np.ndarray, dtype: np.dtype) -> jax.Array:
    largest = np.abs(weight[np.isfinite(weight)]).max(initial=0)
    if largest > float(jnp.finfo(dtype).max):
        raise ValueError(f"load_state_dict: a weight of {largest:g} does not fit in {dtype}.")
    return jnp.array(weight, dtype)


def _check(wanted: State, given: State) -> None:
    problems = [f"`{key}` is missing" for key in wanted if key not in given]
    problems += [f"`{key}` is unexpected" for key in given if key not in wanted]
    problems += [
        f"`{key}` must be {x.shape}, got {given[key].shape}"
        for key, x in wanted.items()
        if key in given and given[key].shape != x.shape
    ]
    if problems:
        more = f"; and {len(problems) - 12} more" if len(problems) > 12 else ""
        raise ValueError(f"load_state_dict: {'; '.join(problems[:12])}{more}.")
