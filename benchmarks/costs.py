"""The machine, and costs other than running time. Each is measured in a new process."""

import importlib.metadata
import os
import platform
import re
import resource
import time
import timeit
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from benchmarks.workloads import Workload


def describe_machine() -> dict[str, Any]:
    """Its name, its libraries, and its best rate for a matrix product."""
    import jax
    import numpy as np

    device, rates = jax.devices()[0], []
    name = device.device_kind
    if device.platform == "cpu":
        listing = Path("/proc/cpuinfo").read_text() if platform.system() == "Linux" else ""
        model = re.search(r"model name\s*: (.*)", listing)
        name = f"{os.cpu_count()} cores of {model[1] if model else platform.processor()}"
        name += " (AVX-512)" * ("avx512f" in listing)  # Virtual machines often give no model.
    for size in (512, 1024, 2048) if device.platform == "cpu" else (8192,):
        x = jax.numpy.asarray(np.random.default_rng(0).random((size, size), "f"))
        product = jax.jit(jax.numpy.dot)
        seconds = min(
            timeit.repeat(
                lambda x=x, product=product: product(x, x).block_until_ready(), number=1, repeat=12
            )
        )
        rates.append(2 * size**3 / seconds)
    installed = {x.name.lower(): x.version for x in importlib.metadata.distributions()}
    versions = {
        x: installed[x] for x in ("jax", "flax", "torch", "keras", "onnxruntime") if x in installed
    }
    return {"platform": device.platform, "name": name, "versions": versions, "peak": max(rates)}


def import_time() -> str:
    began = time.perf_counter()
    import jax  # noqa: F401

    middle = time.perf_counter()
    import jaxseq  # noqa: F401

    return f"{time.perf_counter() - middle:.2f} s, after {middle - began:.2f} s for JAX"


def train_step(workload: Workload, run: bool = True) -> str:
    import jax

    from benchmarks.contenders import ours

    params, x = jax.device_put((ours.build_module(workload).params, ours.as_ragged(workload)[0]))
    step = jax.jit(
        jax.grad(
            lambda params, x: (ours.pure(workload, params, x).values * workload.direction).sum()
        )
    )
    began = time.perf_counter()
    compiled = step.lower(params, x).compile()
    report = f"compiles in {time.perf_counter() - began:.1f} s"
    if run:
        seconds = min(
            timeit.repeat(lambda: jax.block_until_ready(compiled(params, x)), number=1, repeat=3)
        )
        scratch = compiled.memory_analysis().temp_size_in_bytes
        tokens = int(x.lengths.sum())
        report += f"; for each token, {1e6 * seconds / tokens:.3g} µs"
        report += f" and {scratch / workload.capacity / 1e3:.0f} kB of scratch"
    return report


def long_sequence() -> str:
    import jax

    import jaxseq

    params = jaxseq.init_encoder_layer(jax.random.key(0), 256, 4)
    x = jax.random.normal(jax.random.key(1), (32_768, 256))
    step = jax.jit(
        jax.grad(lambda params, x: jax.numpy.sin(jaxseq.apply_encoder(params, x).values).sum())
    )
    began = time.perf_counter()
    jax.block_until_ready(step(params, jaxseq.Ragged(x, [len(x)])))
    on_host = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if platform.system() == "Darwin" else 1024
    )
    peak = (jax.devices()[0].memory_stats() or {}).get("peak_bytes_in_use", on_host)
    return f"{peak / 1e9:.2f} GB at its peak, {time.perf_counter() - began:.0f} s with compiling"


_LSTM, _ENCODER = Workload("lstm"), Workload("encoder")
COSTS = {
    "`import jaxseq`": import_time,
    "lstm-sentences, train step": partial(train_step, _LSTM),
    "lstm-sentences, ten times the batch": partial(train_step, replace(_LSTM, batch=640)),
    "encoder-sentences, train step": partial(train_step, _ENCODER),
    "encoder-sentences, ten times the batch": partial(train_step, replace(_ENCODER, batch=640)),
    "encoder-sentences, 12 layers": partial(train_step, replace(_ENCODER, layers=12), run=False),
    "32,768 tokens in one sequence, train step of one encoder layer": long_sequence,
}
