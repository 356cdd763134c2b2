"""One optimiser step, on every device."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jax.sharding import Mesh

from jaxseq.data.batcher import Batch
from jaxseq.parallel import mean_over_shards
from jaxseq.train.config import Train
from jaxseq.train.network import PRETRAINED, Network, Weights


def make_optimizer(
    config: Train, total_steps: int, *, fine_tunes: bool = False
) -> optax.GradientTransformation:
    """AdamW on clipped gradients, at a rate that warms up and then falls linearly to zero."""
    warmup = config.warmup_fraction * total_steps + 1

    def rate(step: Any) -> Any:
        decay = jnp.maximum(total_steps - step, 0) / max(total_steps - warmup + 1, 1)
        return config.learning_rate * jnp.minimum((step + 1) / warmup, decay)

    def kernels(weights: Weights) -> dict[str, bool]:
        return {name: weight.ndim > 1 for name, weight in weights.items()}

    def published(weights: Weights) -> dict[str, bool]:
        return {name: name.startswith(PRETRAINED) for name in weights}

    optimizer = optax.adamw(rate, b2=0.98, weight_decay=config.weight_decay, mask=kernels)
    if fine_tunes:
        slower = optax.scale(config.pretrained_learning_rate / config.learning_rate)
        optimizer = optax.chain(optimizer, optax.masked(slower, published))
    return optax.chain(optax.clip_by_global_norm(config.max_gradient_norm), optimizer)


def make_update(
    network: Network, optimizer: optax.GradientTransformation, mesh: Mesh, seed: int
) -> Callable[[Any, Batch, Any], tuple[Any, jax.Array]]:
    """Returns `(state, batch, step) -> (state, loss)`."""

    def shard_loss(weights: Weights, shard: tuple[Batch, jax.Array]) -> Any:
        batch, key = shard
        return network.bind(weights).loss(batch.data, batch.mask, nnx.Rngs(dropout=key))

    mean_loss = mean_over_shards(shard_loss, mesh)

    def update(state: Any, batch: Batch, step: Any) -> tuple[Any, jax.Array]:
        weights, moments = state
        keys = jax.random.split(jax.random.fold_in(jax.random.key(seed), step), mesh.size)
        loss, gradients = jax.value_and_grad(mean_loss)(weights, (batch, keys))
        updates, moments = optimizer.update(gradients, moments, weights)
        return (optax.apply_updates(weights, updates), moments), loss

    return jax.jit(update, donate_argnums=0)
