"""What the NNX modules share: reading and assigning weights, and a dropout mode."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from jaxseq.core.checks import check_rate, is_traced


def read_weights[Params](module: nnx.Module, kind: type[Params]) -> Params:
    """Fills the dataclass `kind` from the attributes of `module` that have its fields' names."""
    values = (getattr(module, field.name) for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(*(x.get_value() if isinstance(x, nnx.Variable) else x for x in values))


def assign_weights[Params](module: nnx.Module, old: Params, new: Params) -> None:
    """Replaces `old`, whose leaves lie at the same paths as the weights of `module`, with `new`.

    Nothing changes unless all of `new` fits. Variables keep their metadata and their sharding.
    """
    expected, given = (jax.tree.map(jnp.shape, tree) for tree in (old, new))
    if given != expected:
        caller = type(module).__name__
        raise ValueError(f"{caller}: `params` must have the shapes {expected}, got {given}.")
    for (*path, last), value in jax.tree.leaves_with_path(new):
        owner = functools.reduce(_child, path, module)
        if isinstance(variable := getattr(owner, last.name), nnx.Variable):
            variable.set_value(_placed_like(value, variable.get_value()))
        else:
            setattr(owner, last.name, value)


def _child(node: Any, key: Any) -> Any:
    return node[key.idx] if isinstance(key, jax.tree_util.SequenceKey) else getattr(node, key.name)


def _placed_like(new: jax.Array, old: jax.Array) -> jax.Array:
    # A NumPy array is copied, so that the module does not change along with it.
    new = jnp.array(new) if not isinstance(new, jax.Array) else new
    is_spread = isinstance(old, jax.Array) and not is_traced(old) and len(old.devices()) > 1
    return jax.device_put(new, old.sharding) if is_spread else new


class Dropping(nnx.Module):
    """A module with dropout of its own while it is training."""

    def _set_dropout(self, rate: float, deterministic: bool, rngs: nnx.Rngs) -> None:
        check_rate(type(self).__name__, "dropout_rate", rate)
        self.dropout_rate, self.deterministic = rate, deterministic
        self.rngs = nnx.data(rngs.dropout.fork() if rate else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout."""
        if deterministic is not None:
            self.deterministic = deterministic

    def _drops(self, deterministic: bool | None) -> bool:
        """Whether dropout applies in a call that passes this `deterministic`."""
        deterministic = self.deterministic if deterministic is None else deterministic
        return bool(self.dropout_rate) and not deterministic

    def _dropout_key(self, rngs: nnx.Rngs | None) -> jax.Array | None:
        """The next key of the call's `rngs` or, without those, of the module's own stream."""
        stream = self.rngs if rngs is None else rngs.dropout
        return None if stream is None else stream()
