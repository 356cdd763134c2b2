"""What the Linen modules share."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import errors, linen
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike

from jaxseq.core.backends import Implementation
from jaxseq.ragged.forms import Sequences

_NOT_FOR_INIT = {"parent", "name", "dtype", "batch_first", "implementation"}
_NOT_FOR_INIT |= {"dropout_rate", "deterministic"}


class Weights(linen.Module):
    """Keeps a pure function's weights as plain variables, named like `layers.0.1.bias`.

    The module's fields are the options of its `_init` function.
    """

    _init: ClassVar[Callable[..., Any]]

    @linen.nowrap
    def _options(self) -> dict[str, Any]:
        fields = (field.name for field in dataclasses.fields(self))
        return {name: getattr(self, name) for name in fields if name not in _NOT_FOR_INIT}

    @linen.nowrap
    def _shapes(self, **widths: int) -> Any:
        """The weights for inputs of these widths, as shapes alone."""
        return layout(type(self)._init, **self._options(), **widths)[0]

    @linen.nowrap
    def _params(self, **widths: int) -> Any:
        """The weights for inputs of these widths, which are drawn if this is `init`."""
        init, options = type(self)._init, self._options() | widths
        shapes, names = layout(init, **options)
        if not self.has_variable("params", names[0]) and self.is_mutable_collection("params"):
            drawn = jax.tree.leaves(init(self.make_rng("params"), **options))
            for name, weight in zip(names, drawn, strict=True):
                self.put_variable("params", name, weight)
        weights = self._read(shapes, names)
        for name, weight, wanted in zip(
            names, *map(jax.tree.leaves, (weights, shapes)), strict=True
        ):
            if weight.shape != wanted.shape:
                raise ValueError(
                    f"{type(self).__name__}: inputs with {widths} need `{name}` to be "
                    f"{wanted.shape}, but it is {weight.shape}."
                )
        return weights

    @linen.nowrap
    def _read(self, shapes: Any, names: list[str]) -> Any:
        for name in names:
            if not self.has_variable("params", name):
                raise errors.ScopeParamNotFoundError(name, "/" + "/".join(self.path))
        return jax.tree.unflatten(
            jax.tree.structure(shapes), [self.get_variable("params", n) for n in names]
        )


class Drawn(Weights, kw_only=True):
    """The options that every kernel and bias is drawn with."""

    use_bias: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    kernel_init: Initializer | None = None
    bias_init: Initializer | None = None


class Layer(Drawn, kw_only=True):
    """A module over sequences. With dropout, give `deterministic` here or to each call."""

    batch_first: bool = True
    dropout_rate: float = 0.0
    deterministic: bool | None = None
    implementation: Implementation = "auto"

    @linen.nowrap
    def _settings(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("batch_first", "dtype", "implementation")}

    @linen.nowrap
    def _mode(self, deterministic: bool | None = None, **options: Any) -> dict[str, Any]:
        """Adds the module's settings and dropout to a call's options."""
        if self.dropout_rate and not linen.merge_param(
            "deterministic", self.deterministic, deterministic
        ):
            options |= {"dropout_rate": self.dropout_rate, "dropout_key": self.make_rng("dropout")}
        return dict(**self._settings(), **options)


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


@functools.lru_cache(maxsize=256)
def layout(init: Callable[..., Any], **options: Any) -> tuple[Any, list[str]]:
    """The shapes of the weights that `init` draws, and a name for each."""
    shapes = jax.eval_shape(lambda: init(jax.random.key(0), **options))
    paths = (path for path, _ in jax.tree.leaves_with_path(shapes))
    return shapes, [jax.tree_util.keystr(path, simple=True, separator=".") for path in paths]
