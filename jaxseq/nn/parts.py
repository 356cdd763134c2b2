"""Modules made of sub-modules, and how those become the parts that the pure functions take.

A sub-module that is exactly one of Flax's own, as we would have made it, is read as plain arrays,
so that the whole call is one compiled function. Any other is called.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
from flax import nnx
from flax.nnx.nn import dtypes
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.dropout import Noise
from jaxseq.core.options import takes
from jaxseq.core.parts import Linear, Norm, NormKind, Swapped, TokenWise, initializers, swapped_in
from jaxseq.nn.base import Dropping, assign_weights
from jaxseq.transformer.params import check_norm


@dataclasses.dataclass(frozen=True)
class Call:
    """What one call of a module hands down to its sub-modules."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike
    deterministic: bool | None = True
    rngs: nnx.Rngs | None = None
    options: Mapping[str, Any] | None = None
    """What the call said about attention, for a layer or attention that was swapped in."""
    path: str = ""
    seeds: list[jax.Array | None] = dataclasses.field(default_factory=list)
    """Holds the call's one dropout seed once it is drawn. Each site hashes its own from that."""

    def into(self, name: str, **changes: Any) -> Call:
        return dataclasses.replace(self, path=f"{self.path}.{name}".lstrip("."), **changes)

    def dropout(self, module: Dropping) -> Noise:
        if not module._drops(self.deterministic):
            return Noise()
        if not self.seeds:
            key = module._dropout_key(self.rngs)
            self.seeds.append(Noise.of(type(module).__name__, module.dropout_rate, key).seed)
        return Noise(self.seeds[0], module.dropout_rate)

    def token_wise(self, parent: nnx.Module, name: str, shape: tuple[int, int]) -> TokenWise:
        """The part for a sub-module that maps rows of `shape[0]` features to `shape[1]`."""
        module = getattr(parent, name)
        plain = _as_linear(module, self.dtype) or _as_norm(module)
        if plain is None:
            return self.into(name).swapped(module, shape)
        if plain.shape != shape:
            raise ValueError(
                f"`{self.into(name).path}` must map {shape[0]} features to {shape[1]}, but its "
                f"weights are {jax.tree.leaves(plain)[0].shape}."
            )
        return plain

    def swapped(self, module: Any, shape: tuple[int, int], **options: Any) -> Swapped:
        """Wraps a user's module, so that the call's `deterministic` and `rngs` reach it."""
        if not callable(module):
            raise TypeError(f"`{self.path}` must be a module, got {type(module).__name__}.")
        fn = module.__call__ if isinstance(module, nnx.Module) else module
        inner = [x for _, x in nnx.iter_graph(module)] if isinstance(module, nnx.Module) else []
        if self.deterministic is not None:
            if takes(fn, "deterministic"):
                options["deterministic"] = self.deterministic
            elif any(hasattr(x, "deterministic") for x in inner if isinstance(x, nnx.Module)):
                module = nnx.clone(module, variables=False)
                module.set_attributes(deterministic=self.deterministic)
        if self.rngs is not None:
            if takes(fn, "rngs"):
                options["rngs"] = self.rngs
            elif not self.deterministic and any(isinstance(x, _RANDOM) for x in inner):
                raise TypeError(
                    f"`{self.path}` draws random numbers, but its call takes no `rngs`. Add that "
                    "argument to it, or leave `rngs` out so that it uses its own."
                )
        return Swapped(self.path, partial(module, **options), shape, self.param_dtype)


_RANDOM = nnx.RngStream, nnx.Dropout


def _as_linear(module: Any, dtype: DTypeLike | None) -> Linear | None:
    if type(module) is not nnx.Linear or module.dtype != dtype:
        return None
    usual = (
        module.dot_general is jax.lax.dot_general and module.promote_dtype is dtypes.promote_dtype
    )
    if not usual or module.precision is not None or module.preferred_element_type is not None:
        return None
    return Linear(_value(module.kernel), _value(module.bias))


def _as_norm(module: Any) -> Norm | None:
    if type(module) not in (nnx.LayerNorm, nnx.RMSNorm) or module.scale is None:
        return None
    axes = module.reduction_axes, module.feature_axes, module.axis_name
    if axes != (-1, -1, None) or module.dtype or module.promote_dtype is not dtypes.promote_dtype:
        return None
    if type(module) is nnx.RMSNorm:
        return Norm(_value(module.scale), None, module.epsilon, "rms")
    return Norm(_value(module.scale), _value(module.bias), module.epsilon)


def _value(variable: nnx.Variable | None) -> Any:
    return None if variable is None else variable.get_value()


def make_linear(
    shape: tuple[int, int],
    *,
    use_bias: bool,
    dtype: DTypeLike | None,
    param_dtype: DTypeLike,
    kernel_init: Initializer | None,
    bias_init: Initializer | None,
    rngs: nnx.Rngs,
) -> nnx.Linear:
    """A projection with this library's default initializers."""
    kernel_init, bias_init = initializers(kernel_init, bias_init)
    return nnx.Linear(
        *shape,
        use_bias=use_bias,
        dtype=dtype,
        param_dtype=param_dtype,
        kernel_init=kernel_init,
        bias_init=bias_init,
        rngs=rngs,
    )


def make_norm(
    features: int,
    *,
    norm: NormKind,
    epsilon: float,
    use_bias: bool,
    param_dtype: DTypeLike,
    rngs: nnx.Rngs,
) -> nnx.LayerNorm | nnx.RMSNorm:
    """A norm. Flax's fast variance would lose precision on features with a large mean."""
    check_norm("a Transformer layer", norm, epsilon)
    make = nnx.RMSNorm if norm == "rms" else partial(nnx.LayerNorm, use_bias=use_bias)
    return make(
        features, epsilon=epsilon, param_dtype=param_dtype, use_fast_variance=False, rngs=rngs
    )


class Composite[Parts](nnx.Module):
    """A module whose sub-modules lie at the same paths as the parts of its pure function."""

    dtype: DTypeLike | None
    param_dtype: DTypeLike

    @property
    def params(self) -> Parts:
        """The weights as plain arrays, for the pure functions."""
        parts = self._parts_for()
        for part in swapped_in(parts):
            raise TypeError(
                f"{type(self).__name__}: `{part.name}` has been replaced by a module that plain "
                "`params` cannot hold. Use `nnx.state` and `nnx.update` for its weights."
            )
        return parts

    def assign(self, params: Parts) -> None:
        """Overwrites the weights from a tree like `params`. Nothing changes unless all fit."""
        assign_weights(self, self.params, params)

    def _parts(self, call: Call) -> Parts:
        raise NotImplementedError

    def _parts_for(
        self,
        inputs: Sequence[object] = (),
        deterministic: bool | None = True,
        rngs: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> Parts:
        return self._parts(Call(self.dtype, self.param_dtype, deterministic, rngs, options))
