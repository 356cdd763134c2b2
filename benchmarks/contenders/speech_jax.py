"""jaxseq, Flax, optax and plain JAX on the speech rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx

import jaxseq
from benchmarks import audio
from benchmarks.contenders.in_jax import calls
from benchmarks.workloads import Runner, Workload, mask_of
from jaxseq import Ragged


def _runner(train: bool, apply: Callable[..., jax.Array], batches: list[tuple[Any, ...]]) -> Runner:
    """Times `apply(floats, *others)`, or the gradient of its outputs' squares for `floats`."""

    def loss(*args: Any) -> jax.Array:
        y = apply(*args)
        return y.sum() if y.ndim == 1 else jnp.square(y).sum()

    run = jax.jit(jax.grad(loss) if train else apply)
    return Runner(calls(run, batches), lambda result: audio.sizes(jax.tree.leaves(result)))


def ragged(workload: Workload, train: bool, parts: int = 1) -> Runner:
    """Deals each batch into `parts` smaller ones, all of one capacity."""
    conv = audio.convolution(workload)
    dealt = [
        [(x[part::parts], n[part::parts]) for x, n in zip(*batch, strict=True)]
        for batch in audio.batches(workload)
        for part in range(parts)
    ]
    capacities = np.max([[n.sum() for _, n in batch] for batch in dealt], axis=0).tolist()

    def prepare(batch: list[tuple[np.ndarray, np.ndarray]]) -> tuple[Any, ...]:
        xs = [
            Ragged(x[:, : n.max()][mask_of(n)], n, capacity=capacity)
            for (x, n), capacity in zip(batch, capacities, strict=True)
        ]
        if workload.kind in ("scan", "ctc"):
            return [x.values for x in xs if x.dtype.kind == "f"], xs
        return [xs[0].values, conv.kernel, conv.bias], xs

    def apply(floats: list[jax.Array], xs: list[Ragged]) -> jax.Array:
        x = xs[0].with_flat_values(floats[0])
        if workload.kind == "ctc":
            return jaxseq.ctc_loss(x, xs[1])
        if workload.kind == "scan":
            return jaxseq.linear_scan(x, x.with_flat_values(floats[1]))[0].values
        params = jaxseq.ConvParams(*floats[1:], conv.stride, conv.padding, 1, conv.groups)
        return jaxseq.apply_conv(params, x).values

    return _runner(train, apply, list(map(prepare, dealt)))


def in_tenths(workload: Workload, train: bool) -> Runner:
    """The same tokens in ten calls, which take as long as one if the time is linear."""
    tenths = ragged(workload, train, 10).calls
    groups = (tenths[start : start + 10] for start in range(0, len(tenths), 10))
    return Runner([partial(_call_each, group) for group in groups])


def _call_each(group: list[Callable[[], Any]]) -> None:
    for call in group:
        call()


def flax_conv(workload: Workload, train: bool) -> Runner:
    conv = audio.convolution(workload)
    options = {"padding": conv.padding, "feature_group_count": conv.groups}
    module = linen.Conv(workload.width, len(conv.kernel), conv.stride, **options)

    def apply(floats: list[jax.Array], mask: jax.Array) -> jax.Array:
        x, kernel, bias = floats
        y = module.apply({"params": {"kernel": kernel, "bias": bias}}, x * mask)
        return y * mask[:, :: conv.stride]

    batches = audio.batches(workload)
    masks = (mask_of(batch.lengths[0])[..., None] for batch in batches)
    floats = ([*batch.arrays, conv.kernel, conv.bias] for batch in batches)
    return _runner(train, apply, list(zip(floats, masks, strict=True)))


def sequential_scan(workload: Workload, train: bool) -> Runner:
    def step(h: jax.Array, inputs: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        h = inputs[0] * h + inputs[1]
        return h, h

    def apply(a: jax.Array, b: jax.Array) -> jax.Array:
        inputs = [a.swapaxes(0, 1), b.swapaxes(0, 1)]
        return jax.lax.scan(step, jnp.zeros_like(b[:, 0]), inputs)[1].swapaxes(0, 1)

    return _scan_runner(workload, train, apply)


def associative_scan(workload: Workload, train: bool) -> Runner:
    def compose(first: Any, second: Any) -> tuple[jax.Array, jax.Array]:
        return first[0] * second[0], second[0] * first[1] + second[1]

    return _scan_runner(
        workload, train, lambda a, b: jax.lax.associative_scan(compose, (a, b), axis=1)[1]
    )


def _scan_runner(workload: Workload, train: bool, scan: Callable[..., jax.Array]) -> Runner:
    """The padding needs no mask: both inputs are zero there, and so is the output."""
    batches = [(batch.arrays,) for batch in audio.batches(workload)]
    return _runner(train, lambda floats: scan(*floats), batches)


def optax_ctc(workload: Workload, train: bool) -> Runner:
    batches = [
        (logits, 1.0 - mask_of(frames), labels, 1.0 - mask_of(characters))
        for (logits, labels), (frames, characters) in audio.batches(workload)
    ]
    return _runner(train, optax.ctc_loss, batches)


def wav2vec2(workload: Workload, train: bool) -> Runner:
    graph, weights, rest = nnx.split(jaxseq.models.from_pretrained(audio.MODEL), nnx.Param, ...)

    def apply(weights: nnx.State, rest: nnx.State, waveforms: Ragged) -> jax.Array:
        return nnx.merge(graph, weights, rest)(waveforms).values

    return _runner(train, apply, [(weights, rest, Ragged.from_list(audio.waveforms(workload)))])
