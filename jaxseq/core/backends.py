"""Chooses how a kernel runs: by platform, plainly, or as an exporter asks."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, Protocol, TypeAlias, get_args

import jax
from jax import lax

from jaxseq.core.autodiff import with_backward
from jaxseq.core.checks import check_choice

Implementation: TypeAlias = Literal["auto", "narrow", "wide", "reference"]
"""`"narrow"` works in cache-sized blocks and `"wide"` in few large ones. `"auto"` compiles the
first for CPUs and the second for accelerators. `"reference"` is plain and slow."""


class Kernel(Protocol):
    """One function of a pytree, written plainly and written fast. It closes over no tracer."""

    def reference(self, inputs: Any) -> Any:
        """Returns the outputs, by operations that JAX can differentiate."""

    def forward(self, inputs: Any, *, save: bool, wide: bool) -> tuple[Any, Any]:
        """Returns the outputs and, if `save`, what `backward` needs."""

    def backward(
        self, inputs: Any, outputs: Any, saved: Any, cotangents: Any, *, wide: bool
    ) -> Any:
        """Maps the cotangents of `floats(outputs)` to those of `floats(inputs)`."""


class Exporter(Protocol):
    """A target other than XLA, which has kernels of its own and shapes that follow data."""

    def run(self, kernel: Kernel, inputs: Any) -> Any:
        """Returns the kernel's outputs."""

    def size(self, value: jax.Array) -> Any:
        """Returns a symbolic dimension that equals the scalar `value`."""


# Thread-local, and part of jit's cache key, so that no trace is shared with an export.
exporter = jax.make_user_context(default_value=None)


def run_kernel(kernel: Kernel, inputs: Any, implementation: Implementation) -> Any:
    """Runs `kernel`, differentiably to any order."""
    check_choice("jaxseq", "implementation", implementation, get_args(Implementation))
    if exporter.value is not None:
        return exporter.value.run(kernel, inputs)
    if implementation == "reference":
        return kernel.reference(inputs)

    def on_platform(method: Callable[..., Any], *args: Any, **options: Any) -> Any:
        narrow, wide = (partial(method, **options, wide=wide) for wide in (False, True))
        if implementation == "auto":
            return lax.platform_dependent(*args, cpu=narrow, default=wide)
        return (wide if implementation == "wide" else narrow)(*args)

    forward = partial(on_platform, kernel.forward)
    backward = partial(on_platform, kernel.backward)
    return with_backward(forward, backward, kernel.reference, inputs)
