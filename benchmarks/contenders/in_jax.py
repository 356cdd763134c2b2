"""What the contenders that run on JAX share."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Runner, Workload, mask_of


def calls(fn: Callable[..., Any], batches: Sequence[tuple[Any, ...]]) -> list[Callable[[], Any]]:
    """Calls of `fn` on batches that are already on the device."""
    return [
        partial(lambda args: jax.block_until_ready(fn(*args)), x) for x in jax.device_put(batches)
    ]


def runner(
    workload: Workload,
    train: bool,
    apply: Callable[..., jax.Array],
    weights: Any,
    batches: Sequence[tuple[Any, ...]],
    tokens: Callable[[Any], Any] | None = None,
    jit: Callable[..., Any] = jax.jit,
) -> Runner:
    """Times `apply(weights, *batch)`, which is zero on padding, or the gradient of a loss of it.

    `tokens` picks the real tokens out of the first batch's outputs, if those are not padded.
    """
    direction = workload.direction
    weights = jax.device_put(weights)

    def loss(*args: Any) -> jax.Array:
        return jnp.sum(apply(*args) * direction)

    def digest(result: Any) -> Any:
        if train:
            return workload.gradient_size(jax.tree.leaves(result))
        return tokens(result) if tokens else np.asarray(result)[mask_of(workload.lengths[0])]

    return Runner(calls(partial(jit(jax.grad(loss) if train else apply), weights), batches), digest)
