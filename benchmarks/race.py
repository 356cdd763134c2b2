"""Times a row: one process for each contender, taking turns."""

import importlib
import multiprocessing
import os
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import numpy as np

from benchmarks.rows import OURS, ROWS, SORTED
from benchmarks.workloads import Runner

_TURN_SECONDS = 0.1
_runners: dict[str, Runner] = {}


class Race:
    """Keeps each contender's process from row to row."""

    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share one GPU.
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def ask(self, contender: str, fn: Any, *args: Any) -> Any:
        if contender not in self._processes:
            self._processes[contender] = ProcessPoolExecutor(
                1, multiprocessing.get_context("spawn")
            )
        return self._processes[contender].submit(fn, *args).result()

    def run(self, name: str, mode: str, only: list[str] | None = None) -> dict[str, Any] | None:
        """Returns each contender's median milliseconds for a batch, and its seconds to compile."""
        row = ROWS[name]
        entrants = [x for x in row.contenders if not only or x in only]
        ready = {x: result for x in entrants if (result := self.ask(x, _prepare, name, mode, x))}
        if OURS not in ready:
            return None
        if not row.workload.dropout:
            _check(name, {x: digest for x, (_, digest) in ready.items()}, row.workload.dtype)
        times: dict[str, list[float]] = {contender: [] for contender in ready}
        for _ in range(row.rounds):
            best = min((min(x) for who, x in times.items() if x and is_peer(who)), default=np.inf)
            for contender, seen in times.items():
                # More rounds cannot make a peer that is this far behind the fastest.
                if not (seen and is_peer(contender) and min(seen) > 2 * best):
                    time.sleep(0.05)  # The last one's threads are still spinning.
                    seen.append(self.ask(contender, _time))
        milliseconds = {contender: 1e3 * statistics.median(x) for contender, x in times.items()}
        return {"ms": milliseconds, "first_call_seconds": ready[OURS][0]}

    def close(self) -> None:
        for process in self._processes.values():
            process.shutdown()


def is_peer(contender: str) -> bool:
    return contender != SORTED and not contender.startswith(OURS)


def _check(name: str, digests: dict[str, Any], dtype: str) -> None:
    ours, tolerance = digests[OURS], 0.01 if dtype == "float32" else 0.1
    for contender, theirs in digests.items():
        if theirs is not None:
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            if not error < tolerance:
                raise AssertionError(f"{name}: {contender} differs from {OURS} by {error:.2g}.")


def _prepare(name: str, mode: str, contender: str) -> tuple[float, Any] | None:
    warnings.simplefilter("ignore")
    row = ROWS[name]
    module, function = row.contenders[contender].split(".")
    try:
        build = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    except ModuleNotFoundError as error:
        print(f"{contender} sits out: {error}.")
        return None
    if (runner := build(*row.arguments, row.workload, mode == "train")) is None:
        return None
    _runners["current"], first_call, digest = runner, 0.0, None
    for index, call in enumerate(runner.calls[runner.warm_up]):
        began, result = time.perf_counter(), call()
        if index == 0:
            first_call = time.perf_counter() - began
            digest = runner.digest and np.asarray(runner.digest(result), np.float64)
    return first_call, digest


def _time() -> float:
    calls, began, count = _runners["current"].calls, time.perf_counter(), 0
    while count == 0 or time.perf_counter() - began < _TURN_SECONDS:
        for call in calls:
            call()
        count += len(calls)
    return (time.perf_counter() - began) / count
