"""Modules made of sub-modules, and how those become the parts that the pure functions take.

Our own `Dense` layers and norms are read as plain arrays, so that the whole call is one compiled
function. They are called only while something watches them, and a user's own always are.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen, traverse_util
from flax.linen import module as linen_module
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.dropout import Noise
from jaxseq.core.options import takes
from jaxseq.core.parts import Linear, Norm, NormKind, Swapped, TokenWise, initializers
from jaxseq.linen.base import width
from jaxseq.ragged.forms import Sequences
from jaxseq.transformer.params import check_norm


@dataclasses.dataclass(frozen=True)
class Call:
    """What one call of a module hands down to its sub-modules."""

    features: int
    other_widths: Sequence[int | None]
    """Of an attention's keys and values. `None` for one that is the same as the one before."""
    deterministic: bool | None
    options: Mapping[str, Any] | None
    """What the call said about attention, for a layer or attention that is called as a whole."""
    seeds: list[jax.Array | None] = dataclasses.field(default_factory=list)
    """Holds the call's one dropout seed once it is drawn. Each site hashes its own from that."""


def is_watched() -> bool:
    """Whether `intercept_methods` or `capture_intermediates` expects to see each module's call."""
    captures = linen_module._context.capture_stack
    return bool(linen_module._global_interceptor_stack) or bool(captures and captures[-1])


class Composite(linen.Module, kw_only=True):
    """A module of projections. With dropout, give `deterministic` here or to each call."""

    use_bias: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None

    def _parts(self, call: Call) -> Any:
        raise NotImplementedError

    @linen.nowrap
    def _parts_for(
        self,
        inputs: Sequence[Sequences | None],
        deterministic: bool | None = True,
        rngs: Any = None,
        options: Mapping[str, Any] | None = None,
    ) -> Any:
        if rngs is not None:
            raise TypeError(f"{type(self).__name__}: give `rngs` to `init` or `apply`.")
        first, *others = [None if x is None else width(x) for x in inputs or [None]]
        features = self._stored_width() if first is None else first
        deterministic = self.deterministic if deterministic is None else deterministic
        return self._parts(Call(features, others, deterministic, options))

    @linen.nowrap
    def _stored_width(self) -> int:
        """The width of a token, for a method that has no input to infer it from."""
        weights = linen.meta.unbox(dict(self.variables.get("params", {})))
        axes = {("query", "kernel"): 0, ("output", "kernel"): 1, ("mlp_norm", "scale"): 0}
        for path, weight in traverse_util.flatten_dict(weights).items():
            if path[-2:] in axes:
                return weight.shape[axes[path[-2:]]]
        raise ValueError(f"{type(self).__name__}: this needs weights, so call the module first.")

    @linen.nowrap
    def _dropout(self, call: Call) -> Noise:
        if not self.dropout_rate:
            return Noise()
        own = self.deterministic if call.deterministic is None else None
        if linen.merge_param("deterministic", own, call.deterministic):
            return Noise()
        if not call.seeds:
            key = self.make_rng("dropout")
            call.seeds.append(Noise.of(type(self).__name__, self.dropout_rate, key).seed)
        return Noise(call.seeds[0], self.dropout_rate)

    @linen.nowrap
    def _child(self, kind: Any, name: str, **changes: Any) -> Any:
        """A sub-module of this kind, with each option that this module has too."""
        own = {field.name for field in dataclasses.fields(self)} - {
            "name",
            "parent",
            "deterministic",
        }
        options = {x.name: getattr(self, x.name) for x in dataclasses.fields(kind) if x.name in own}
        return kind(**options | changes, name=name)

    @linen.nowrap
    def _projection(self, call: Call, name: str, shape: tuple[int, int]) -> TokenWise:
        if (module := getattr(self, name)) is not None:
            return self._swapped(call, module, shape)
        kernel_init, bias_init = initializers(self.kernel_init, self.bias_init)
        make = partial(
            linen.Dense,
            shape[1],
            use_bias=self.use_bias,
            dtype=self.dtype,
            param_dtype=self.param_dtype,
            kernel_init=kernel_init,
            bias_init=bias_init,
            name=name,
        )
        if is_watched():
            return self._swapped(call, make(), shape)
        return Linear(*self._weights(name, make, "kernel", shape, self.use_bias))

    @linen.nowrap
    def _norm(self, call: Call, name: str, kind: NormKind, epsilon: float) -> TokenWise:
        check_norm(type(self).__name__, kind, epsilon)
        features = call.features
        new = linen.RMSNorm if kind == "rms" else partial(linen.LayerNorm, use_bias=self.use_bias)
        # Flax's fast variance would lose precision on features with a large mean.
        make = partial(
            new, epsilon, param_dtype=self.param_dtype, use_fast_variance=False, name=name
        )
        if is_watched():
            return self._swapped(call, make(), (features, features))
        biased = self.use_bias and kind == "layer"
        return Norm(*self._weights(name, make, "scale", (features,), biased), epsilon, kind)

    @linen.nowrap
    def _weights(
        self, name: str, make: Callable[[], Any], main: str, shape: tuple[int, ...], biased: bool
    ) -> tuple[jax.Array, jax.Array | None]:
        """A sub-module's kernel or scale, and its bias. If it has none yet, it draws them."""
        names = {main, "bias"} if biased else {main}
        if not names <= set(self.get_variable("params", name, ())):
            make()(jnp.zeros((1, shape[0]), self.param_dtype))
        weights = linen.meta.unbox(self.get_variable("params", name))
        if weights[main].shape != shape:
            raise ValueError(
                f"{type(self).__name__}: these inputs need `{'/'.join([*self.path, name, main])}` "
                f"to be {shape}, but it is {weights[main].shape}."
            )
        return weights[main], weights["bias"] if biased else None

    @linen.nowrap
    def _swapped(self, call: Call, module: Any, shape: tuple[int, int], **options: Any) -> Swapped:
        """Wraps a module that is to be called, so that the call's `deterministic` reaches it."""
        path = "/".join(module.path) if isinstance(module, linen.Module) else repr(module)
        own, asked = getattr(module, "deterministic", None), call.deterministic
        if asked is not None and own is None and takes(module, "deterministic"):
            options["deterministic"] = asked
        elif asked is not None and own not in (None, asked):
            raise ValueError(f"`{path}` has `deterministic={own}`, but the call asks for {asked}.")
        return Swapped(path, partial(module, **options), shape, self.param_dtype)
