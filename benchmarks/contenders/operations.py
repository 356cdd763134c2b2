"""Each sequence operation, and the same on a padded array with a mask."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq
from benchmarks.contenders import in_jax
from benchmarks.workloads import Runner, Workload, mask_of

_BINS = 100


def _mask(x: Any, lengths: Any) -> Any:
    mask = jnp.arange(x.shape[1]) < lengths[:, None]
    return mask if x.ndim == 2 else mask[..., None]


def _take(x: Any, steps: Any, lengths: Any) -> tuple[Any, Any]:
    y = jax.vmap(lambda row, i: row.at[i].get(mode="clip"))(x, steps)
    return jnp.where(_mask(y, lengths), y, 0), lengths


def _steps(x: Any) -> Any:
    return jnp.broadcast_to(jnp.arange(x.shape[1]), x.shape[:2])


def _sum(x: Any, n: Any) -> Any:
    return jnp.where(_mask(x, n), x, 0).sum(1)


def _concat(x: Any, n: Any) -> Any:
    both = jnp.concatenate([x, x], axis=1)
    return _take(
        both, _steps(both) + (_steps(both) >= n[:, None]) * (x.shape[1] - n[:, None]), 2 * n
    )


def _conv(x: Any, n: Any, kernel: Any) -> Any:
    y = jax.lax.conv_general_dilated(
        jnp.where(_mask(x, n), x, 0), kernel, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC")
    )
    return jnp.where(_mask(x, n), y, 0), n


def _erase(x: Any, n: Any) -> Any:
    keep = _mask(x, n) & (x != 0) & (x != 7)
    targets = jnp.where(keep, jnp.cumsum(keep, axis=1) - 1, x.shape[1])
    return jax.vmap(lambda row, i: jnp.zeros_like(row).at[i].set(row))(x, targets), keep.sum(1)


def _enumerate(x: Any, n: Any) -> Any:
    wider = jnp.pad(jnp.where(_mask(x, n), x, 0), [(0, 0), (0, 2)])
    return jnp.stack([wider[:, i : i + x.shape[1]] for i in range(3)], axis=2), n


def _scatter(x: Any, n: Any) -> Any:
    return (
        jnp.zeros((len(x), _BINS))
        .at[jnp.arange(len(x))[:, None], x]
        .add(jnp.where(_mask(x, n), 0.5 * x, 0))
    )


def _pool(mode: str) -> Callable[..., Any]:
    return partial(jaxseq.sequence_pool, mode=mode)


# Ours on a Ragged, and the same on `(padded, lengths)`.
OPERATIONS: dict[str, tuple[Callable[..., Any], Callable[..., Any]]] = {
    "pool sum": (_pool("sum"), _sum),
    "pool mean": (_pool("mean"), lambda x, n: _sum(x, n) / jnp.maximum(n, 1)[:, None]),
    "pool max": (_pool("max"), lambda x, n: jnp.where(_mask(x, n), x, -jnp.inf).max(1)),
    "pool last": (
        _pool("last"),
        lambda x, n: jnp.where(n[:, None] > 0, x[jnp.arange(len(x)), n - 1], 0),
    ),
    "softmax": (
        jaxseq.sequence_softmax,
        lambda x, n: (jax.nn.softmax(x, axis=1, where=_mask(x, n)), n),
    ),
    "reverse": (jaxseq.sequence_reverse, lambda x, n: _take(x, n[:, None] - 1 - _steps(x), n)),
    "concat": (lambda x: jaxseq.sequence_concat([x, x]), _concat),
    "slice": (
        lambda x: jaxseq.sequence_slice(x, x.lengths // 4, x.lengths // 2),
        lambda x, n: _take(x, _steps(x) + n[:, None] // 4, n // 2),
    ),
    "expand": (
        lambda x, v: jaxseq.sequence_expand(v, x),
        lambda x, n, v: (jnp.where(_mask(x, n), v[:, None], 0), n),
    ),
    "conv": (jaxseq.sequence_conv, _conv),
    "reshape": (
        lambda x: jaxseq.sequence_reshape(x, 128),
        lambda x, n: (jnp.where(_mask(x, n), x, 0).reshape(len(x), 2 * x.shape[1], 128), 2 * n),
    ),
    "mask": (
        lambda x: jaxseq.sequence_mask(x.lengths, 160),
        lambda x, n: jnp.arange(160) < n[:, None],
    ),
    "enumerate": (lambda x: jaxseq.sequence_enumerate(x, 3), _enumerate),
    "erase": (lambda x: jaxseq.sequence_erase(x, [0, 7]), _erase),
    "scatter": (
        lambda x: jaxseq.sequence_scatter(
            jnp.zeros((len(x), _BINS)), x, x.with_flat_values(0.5 * x.values)
        ),
        _scatter,
    ),
}


def _inputs(name: str, workload: Workload) -> tuple[list[Any], tuple[Any, ...]]:
    batches, rng = workload.batches(), np.random.default_rng(0)
    if name in ("enumerate", "erase", "scatter", "mask"):
        batches = [(rng.integers(0, _BINS, x.shape[:2], np.int32), n) for x, n in batches]
    shape = {
        "conv": (3, workload.width, workload.width),
        "expand": (workload.batch, workload.width),
    }.get(name)
    return batches, () if shape is None else (rng.standard_normal(shape, np.float32),)


def ragged(name: str, workload: Workload, train: bool) -> Runner:
    batches, extra = _inputs(name, workload)
    inputs = [
        (jaxseq.Ragged(x[mask_of(n)], n, capacity=workload.capacity), *extra) for x, n in batches
    ]
    return Runner(
        in_jax.calls(jax.jit(OPERATIONS[name][0]), inputs),
        lambda y: np.concatenate(y.to_list()) if isinstance(y, jaxseq.Ragged) else y,
    )


def padded(name: str, workload: Workload, train: bool) -> Runner:
    batches, extra = _inputs(name, workload)

    def digest(y: Any) -> Any:
        return (
            np.concatenate([x[:n] for x, n in zip(*jax.device_get(y), strict=True)])
            if isinstance(y, tuple)
            else y
        )

    return Runner(
        in_jax.calls(jax.jit(OPERATIONS[name][1]), [(*x, *extra) for x in batches]), digest
    )
