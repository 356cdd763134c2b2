"""Which weights a built-in cell has, and how each is drawn. Functions and modules share this."""

import dataclasses
from collections.abc import Mapping
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
from jax.nn.initializers import Initializer
from jax.typing import DTypeLike
from jaxtyping import Array

from jaxseq.core.checks import check_choice, check_sizes
from jaxseq.core.numerics import accumulation_dtype, rebox, symmetric_uniform, unbox
from jaxseq.recurrent.cells import Activation, CellParams, GRUParams, RNNParams


class DrawOptions(NamedTuple):
    """The options that every built-in cell is drawn with."""

    use_bias: bool
    param_dtype: DTypeLike
    kernel_init: Initializer | None
    recurrent_kernel_init: Initializer | None
    bias_init: Initializer | None


class WeightSpec(NamedTuple):
    """A weight that holds several gates side by side along its last axis."""

    init: Initializer
    gate_shape: tuple[int, ...]
    gates: int
    dtype: DTypeLike

    @property
    def shape(self) -> tuple[int, ...]:
        return *self.gate_shape[:-1], self.gates * self.gate_shape[-1]

    def draw(self, key: Array) -> Any:
        """Returns the weight, in the box with metadata that `init` puts it in, if there is one."""
        # Some initializers, such as the orthogonal one, do not run in half precision.
        dtype = accumulation_dtype(self.dtype)
        keys = jax.random.split(key, self.gates + 1)[1:]
        gates = [self.init(key, self.gate_shape, dtype) for key in keys]
        weight = jnp.concatenate(list(map(unbox, gates)), axis=-1).astype(self.dtype)
        return rebox(gates[0], weight)


@dataclasses.dataclass(frozen=True)
class CellSpec[Params: CellParams]:
    """A built-in cell's kind, sizes and options."""

    kind: type[Params]
    in_features: int
    hidden_features: int
    options: DrawOptions
    projection_features: int | None = None
    activation: Activation = "tanh"

    def weights(self, caller: str) -> dict[str, WeightSpec]:
        """Checks the options, and returns the weights by their names in `kind`."""
        check_sizes(caller, in_features=self.in_features, hidden_features=self.hidden_features)
        check_choice(caller, "activation", self.activation, get_args(Activation.__value__))
        options, hidden, gates = self.options, self.hidden_features, self.kind.num_gates
        uniform = symmetric_uniform(hidden**-0.5)

        def weight(init: Initializer | None, gates: int, *shape: int) -> WeightSpec:
            return WeightSpec(init or uniform, shape, gates, options.param_dtype)

        specs, output = {}, hidden
        if self.projection_features is not None:
            output = self.projection_features
            check_sizes(caller, projection_features=output)
            specs["projection_kernel"] = weight(options.recurrent_kernel_init, 1, hidden, output)
        specs["input_kernel"] = weight(options.kernel_init, gates, self.in_features, hidden)
        specs["recurrent_kernel"] = weight(options.recurrent_kernel_init, gates, output, hidden)
        if options.use_bias:
            specs["bias"] = weight(options.bias_init, gates, hidden)
            if self.kind is GRUParams:
                specs["candidate_bias"] = weight(options.bias_init, 1, hidden)
        return specs

    def draw_weights(self, caller: str, key: Array) -> dict[str, Any]:
        """Returns each weight as `WeightSpec.draw` does."""
        drawn = {}
        for name, spec in self.weights(caller).items():
            drawn[name], key = spec.draw(key), jax.random.split(key, spec.gates + 1)[0]
        return drawn

    def draw(self, caller: str, key: Array) -> Params:
        """Returns the weights as plain arrays."""
        return self.build({name: unbox(x) for name, x in self.draw_weights(caller, key).items()})

    def build(self, weights: Mapping[str, Any]) -> Params:
        """Puts weights with the names of `self.weights` in their tree."""
        static = {"activation": self.activation} if self.kind is RNNParams else {}
        return self.kind(**{"bias": None, **weights, **static})
