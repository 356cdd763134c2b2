"""What the NNX modules share."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any, ClassVar, TypeVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxseq.core.backends import Implementation
from jaxseq.core.checks import check_rate, is_traced

Params = TypeVar("Params")


def read_weights(module: nnx.Module, kind: type[Params]) -> Params:
    """Fills the dataclass `kind` from the attributes of `module` that have its fields' names."""
    values = (getattr(module, field.name) for field in dataclasses.fields(kind))  # type: ignore[arg-type]
    return kind(*(x.get_value() if isinstance(x, nnx.Variable) else x for x in values))


def assign_weights(caller: str, modules: Sequence[nnx.Module], old: Params, new: Params) -> None:
    """Replaces `old`, which holds what `read_weights` gives for each of `modules`, with `new`.

    Nothing changes unless all of `new` fits. Variables keep their metadata and their sharding.
    """
    expected, given = (jax.tree.map(jnp.shape, tree) for tree in (old, new))
    if given != expected:
        raise ValueError(f"{caller}: `params` must have the shapes {expected}, got {given}.")
    kinds = tuple({type(module.params) for module in modules})  # type: ignore[attr-defined]
    parts = jax.tree.leaves(new, lambda node: isinstance(node, kinds))
    for module, part in zip(modules, parts, strict=True):
        for (key,), value in jax.tree.leaves_with_path(part):
            if isinstance(variable := getattr(module, key.name), nnx.Variable):
                variable.set_value(_placed_like(value, variable.get_value()))
            else:
                setattr(module, key.name, value)


def _placed_like(new: jax.Array, old: jax.Array) -> jax.Array:
    is_spread = isinstance(old, jax.Array) and not is_traced(old) and len(old.devices()) > 1
    return jax.device_put(new, old.sharding) if is_spread else new


class Weights(nnx.Module):
    """Holds a pure function's weights in `weights`, with an `nnx.Param` for each array."""

    def __init__(self, params: Any) -> None:
        self.weights = nnx.data(jax.tree.map(nnx.Param, params))

    @property
    def params(self) -> Any:
        """The weights as plain arrays, for the pure functions."""
        return jax.tree.map(nnx.Param.get_value, self.weights, is_leaf=_is_variable)

    def assign(self, params: Any) -> None:
        """Overwrites the weights with plain arrays in the tree of `params`."""
        jax.tree.map(nnx.Param.set_value, self.weights, params, is_leaf=_is_variable)


class Layer(Weights):
    """A module over sequences, with dropout while it is training."""

    _init: ClassVar[Callable[..., Any]]

    def __init__(
        self,
        *sizes: int,
        rngs: nnx.Rngs,
        batch_first: bool = True,
        dropout_rate: float = 0.0,
        deterministic: bool = False,
        dtype: DTypeLike | None = None,
        implementation: Implementation = "auto",
        **options: Any,
    ) -> None:
        check_rate(type(self).__name__, "dropout_rate", dropout_rate)
        super().__init__(type(self)._init(rngs.params(), *sizes, **options))
        self.batch_first, self.dtype, self.implementation = batch_first, dtype, implementation
        self.dropout_rate, self.deterministic = dropout_rate, deterministic
        self.rngs = nnx.data(rngs.dropout.fork() if dropout_rate else None)

    def set_view(self, deterministic: bool | None = None) -> None:
        """Lets `nnx.view` switch dropout."""
        if deterministic is not None:
            self.deterministic = deterministic

    @property
    def _settings(self) -> dict[str, Any]:
        names = "batch_first", "dtype", "implementation"
        return {name: getattr(self, name) for name in names}

    def _run(
        self,
        apply: Callable[..., Any],
        *args: Any,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
        **options: Any,
    ) -> Any:
        if self.dropout_rate and not (
            self.deterministic if deterministic is None else deterministic
        ):
            stream = self.rngs if rngs is None else rngs.dropout
            key = None if stream is None else stream()
            options |= {"dropout_rate": self.dropout_rate, "dropout_key": key}
        return apply(self.params, *args, **self._settings, **options)


def _is_variable(node: Any) -> bool:
    return isinstance(node, nnx.Variable)
