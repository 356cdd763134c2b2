"""What the Linen modules share."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from flax import errors, linen

from jaxseq.ragged.forms import Sequences


def weight(
    module: linen.Module, name: str, shape: tuple[int, ...], draw: Callable[[jax.Array], Any]
) -> jax.Array:
    """Like `module.param`, which however traces `draw` again at every call to learn `shape`."""
    if not module.has_variable("params", name):
        if not module.is_mutable_collection("params"):
            raise errors.ScopeParamNotFoundError(name, "/" + "/".join(module.path))
        module.put_variable("params", name, draw(module.make_rng("params")))
    value = linen.meta.unbox(module.get_variable("params", name))
    if value.shape != shape:
        raise ValueError(
            f"{type(module).__name__}: these inputs need `{'/'.join([*module.path, name])}` to be "
            f"{shape}, but it is {value.shape}."
        )
    return value


def width(x: Sequences) -> int:
    """The features of a token, in any form."""
    tokens = jax.tree.leaves(x)[0]
    if getattr(tokens, "ndim", 0) < 2:
        raise ValueError(f"The input must have a feature axis, got shape {jnp.shape(tokens)}.")
    return tokens.shape[-1]
