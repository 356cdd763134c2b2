"""Operations that can run in several ways, and the choice among them."""

import abc
import dataclasses
from collections.abc import Callable
from typing import Any, Literal, Protocol, get_args

import jax
from jax import lax

from jaxseq.core.autodiff import with_backward
from jaxseq.core.checks import check_choice

type Implementation = Literal["auto", "narrow", "wide", "reference", "cudnn"]
"""`"narrow"` is the CPU's back end, which works in cache-sized blocks, and `"wide"` is the
accelerators', which works in a few large ones. `"auto"` takes the one for the platform that it is
compiled for. `"reference"` is plain and slow. `"cudnn"` is NVIDIA's fused attention."""


class Backend[Inputs, Outputs](abc.ABC):
    """One way to run an operation. The inputs are a pytree, whose static fields hold options."""

    def refusal(self, inputs: Inputs) -> str | None:
        """Why this back end cannot take the call, or `None` if it can."""
        return None

    @abc.abstractmethod
    def __call__(self, inputs: Inputs) -> Outputs:
        """Returns the outputs, differentiably to any order."""


class Kernel[Inputs, Outputs](Backend[Inputs, Outputs]):
    """A back end whose loops JAX cannot reverse, so that it brings its own backward pass."""

    @abc.abstractmethod
    def forward(self, inputs: Inputs, save: bool) -> tuple[Outputs, Any]:
        """Returns the outputs and, if `save`, a pytree of the residuals that `backward` needs."""

    @abc.abstractmethod
    def backward(self, inputs: Inputs, outputs: Outputs, saved: Any, cotangents: Outputs) -> Inputs:
        """Maps the cotangents of `floats(outputs)` to those of `floats(inputs)`."""

    def __call__(self, inputs: Inputs) -> Outputs:
        return with_backward(self, inputs)


class Exporter(Protocol):
    """An export in progress. Unlike XLA, its target allows shapes that follow the data."""

    backend: str
    """The name under which it has entered its own back ends."""

    def size(self, value: jax.Array) -> Any:
        """Returns a symbolic dimension that equals the scalar `value`."""


# Thread-local, and part of jit's cache key, so that no trace is shared with an export.
exporter = jax.make_user_context(default_value=None)


@dataclasses.dataclass(frozen=True)
class Operation[Inputs, Outputs]:
    """A function with interchangeable back ends, by name. `"reference"` takes every call."""

    name: str
    backends: dict[str, Backend[Inputs, Outputs]]

    def __call__(self, inputs: Inputs, implementation: Implementation) -> Outputs:
        choices = [
            x for x in get_args(Implementation.__value__) if x == "auto" or x in self.backends
        ]
        check_choice(self.name, "implementation", implementation, choices)
        name = implementation if exporter.value is None else exporter.value.backend
        backend = self._automatic(inputs) if name == "auto" else self.backends[name]
        if reason := backend.refusal(inputs):
            raise ValueError(f"{self.name}: the {name!r} back end cannot take this call: {reason}.")
        return backend(inputs)

    def _automatic(self, inputs: Inputs) -> Backend[Inputs, Outputs]:
        cpu, accelerator = self.backends["narrow"], self.backends["wide"]
        if cpu.refusal(inputs) or accelerator.refusal(inputs):
            return self.backends["reference"]
        assert isinstance(cpu, Kernel) and isinstance(accelerator, Kernel)
        return _ByPlatform(cpu, accelerator)


@dataclasses.dataclass(frozen=True)
class _ByPlatform[Inputs, Outputs](Kernel[Inputs, Outputs]):
    """Traces both kernels, since the platform is known only when the program is compiled."""

    cpu: Kernel[Inputs, Outputs]
    accelerator: Kernel[Inputs, Outputs]

    def forward(self, inputs: Inputs, save: bool) -> tuple[Outputs, Any]:
        return self._choose(lambda kernel: kernel.forward(inputs, save))

    def backward(self, inputs: Inputs, outputs: Outputs, saved: Any, cotangents: Outputs) -> Inputs:
        return self._choose(lambda kernel: kernel.backward(inputs, outputs, saved, cotangents))

    def _choose(self, run: Callable[[Kernel[Inputs, Outputs]], Any]) -> Any:
        return lax.platform_dependent(
            cpu=lambda: run(self.cpu), default=lambda: run(self.accelerator)
        )
