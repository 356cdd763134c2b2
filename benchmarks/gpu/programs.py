"""Compiles for an H100 with XLA's real GPU compiler and no device, and checks each program.

Nothing runs, so this shows launches, waits for the host and memory, but not time. It needs JAX's
CUDA plugin and `ptxas`, which `scripts/check-gpu` installs.
"""

import argparse
import re
import sys
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jax.experimental import topologies

import jaxseq
from benchmarks.contenders import ours
from benchmarks.gpu.workloads import WORKLOADS
from benchmarks.workloads import Workload

_H100 = """
platform_name: "CUDA" device_description_str: "H100" dnn_version_info { major: 9 minor: 10 }
gpu_device_info {
  cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  thread_dim_limit_x: 1024 thread_dim_limit_y: 1024 thread_dim_limit_z: 64
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472 registers_per_core_limit: 65536 registers_per_block_limit: 65536
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84942979072
  driver_version: "13.0.0" runtime_version: "13.0.0" compile_time_toolkit_version: "13.0.0"
  dnn_version: "9.10.0" cub_version: "3.1.2"
}"""
_PAGE = Path(__file__).parents[2] / "docs" / "gpu.md"


class Case(NamedTuple):
    workload: Workload
    padded: bool = False
    most_megabytes: float = float("inf")


_SMALL = {name: WORKLOADS[f"{name}-sentences"] for name in ("lstm", "encoder")}
CASES = {name: Case(workload) for name, workload in WORKLOADS.items()}
for _name, _workload in _SMALL.items():
    _giant = replace(_workload, corpus="giant", batch=256)
    CASES[f"{_name}-padded"] = Case(_workload, padded=True)
    CASES[f"{_name}-giant"] = Case(_giant, most_megabytes=2000)
    CASES[f"{_name}-unbounded"] = Case(replace(_workload, bounded=False))
    CASES[f"{_name}-giant-unbounded"] = Case(replace(_giant, bounded=False), most_megabytes=2000)


class Counts(NamedTuple):
    launches: int
    """Kernels and library calls. The body of a loop with a traced trip count is counted once."""
    waits: int
    """Loops with a traced trip count, and branches. Each trip of one waits for the host."""


def count(program: str) -> Counts:
    """Counts what the text of a compiled program launches."""
    found = re.findall(r"^(ENTRY )?%(\S+) \(.*?\{\n(.*?)^\}", program, re.MULTILINE | re.DOTALL)
    bodies = {"ENTRY" if entry else name: body for entry, name, body in found}
    operations = r" = .*? (fusion|custom-call|copy|sort|while|conditional|call)\((.*)"

    def visit(name: str) -> Counts:
        launches = waits = 0
        for kind, rest in re.findall(operations, bodies[name]):
            if kind in ("while", "call"):
                inner = visit(re.findall(r"(?:body|to_apply)=%([\w.\-]+)", rest)[0])
                trips = re.findall(r'known_trip_count":\{"n":"(\d+)', rest)
                repeats = int(trips[0]) if trips else 1
                launches += repeats * inner.launches
                waits += repeats * inner.waits + (kind == "while" and not trips)
            else:
                launches += 1
                waits += kind == "conditional"
        return Counts(launches, waits)

    return visit("ENTRY")


def compile_for_h100(case: Case, train: bool) -> Any:
    """Compiles what the race would run, from shapes alone."""
    workload = case.workload
    (device,) = topologies.get_topology_desc(
        "h100", "cuda", target_config=_H100, topology="1x1x1"
    ).devices
    shaped = partial(
        jax.ShapeDtypeStruct, sharding=jax.sharding.make_single_device_sharding(device)
    )

    def inputs() -> Any:
        params = ours.new_module(workload, jaxseq.nn, rngs=nnx.Rngs(0)).params
        lengths = jnp.zeros(workload.batch, jnp.int32)
        rows = (workload.batch, workload.max_length) if case.padded else (workload.capacity,)
        x = jnp.zeros((*rows, workload.width), workload.dtype)
        if case.padded:
            return params, x, lengths
        return params, jaxseq.Ragged(x, lengths, max_length=workload.max_length)

    def apply(*args: Any) -> jax.Array:
        return jax.tree.leaves(ours.pure(workload, *args))[0]

    step = jax.grad(lambda *args: (apply(*args) * workload.direction).sum()) if train else apply
    shapes = jax.tree.map(lambda x: shaped(x.shape, x.dtype), jax.eval_shape(inputs))
    # The machine code within each kernel is never run, so it need not be optimised.
    quick = {"xla_gpu_disable_gpuasm_optimizations": True, "xla_backend_optimization_level": 0}
    return jax.jit(step).lower(*shapes).compile(quick)


def _faults(case: Case, counts: Counts, megabytes: float) -> Iterator[str]:
    if case.workload.bounded and counts.waits:
        yield "waits for the host although its lengths are bounded"
    if megabytes > case.most_megabytes:
        yield f"needs more than {case.most_megabytes:,} MB of scratch"


def main() -> None:
    parser = argparse.ArgumentParser("scripts/check-gpu", description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"of {', '.join(CASES)}")
    parser.add_argument("--write", action="store_true", help="put the figures in docs/gpu.md")
    arguments = parser.parse_args()
    if unknown := set(arguments.rows) - set(CASES):
        parser.error(f"no such row: {', '.join(unknown)}")
    faults = []
    for name in arguments.rows or CASES:
        cells = []
        for mode in ("infer", "train"):
            compiled = compile_for_h100(CASES[name], mode == "train")
            counts = count(compiled.as_text())
            megabytes = compiled.memory_analysis().temp_size_in_bytes / 1e6
            faults += [f"{name} {mode} {x}." for x in _faults(CASES[name], counts, megabytes)]
            cells.append([f"{x:,.0f}" for x in (*counts, megabytes)])
        line = " | ".join([f"| `{name}`", *map(" / ".join, zip(*cells, strict=True))]) + " |"
        print(line, flush=True)
        if arguments.write:
            _PAGE.write_text(re.sub(rf"(?m)^\| `{name}` \|.*", line, _PAGE.read_text()))
    sys.exit("\n".join(faults) or None)


if __name__ == "__main__":
    main()
