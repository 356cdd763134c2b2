"""Times a row: one process for each contender, taking turns."""

import importlib
import multiprocessing
import os
import statistics
import time
import timeit
import warnings
from concurrent.futures import Future, ProcessPoolExecutor, wait
from typing import Any

import numpy as np

from benchmarks.rows import OURS, ROWS, SORTED
from benchmarks.workloads import Runner

_TURN_SECONDS = 0.1
Job = tuple[str, str, str]
"""A row, a mode and a contender."""
_runners: dict[Job, Runner] = {}


class Race:
    """Keeps each contender's process from row to row."""

    def __init__(self) -> None:
        os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # They share one GPU.
        self._processes: dict[str, ProcessPoolExecutor] = {}
        self._ahead: dict[Job, tuple[str, Future[Any]]] = {}

    def submit(self, process: str, fn: Any, *args: Any) -> Future[Any]:
        if process not in self._processes:
            self._processes[process] = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        return self._processes[process].submit(fn, *args)

    def prepare(self, names: list[str], mode: str, only: list[str] | None = None) -> None:
        """Warms these rows up side by side. On a GPU, compiling takes far longer than timing."""
        self.close()
        jobs = [(name, mode, x) for name in names for x in _contenders(name, only)]
        in_torch = [job for job in jobs if ROWS[job[0]].contenders[job[2]].startswith("pytorch")]
        in_jax = [job for job in jobs if job not in in_torch]
        cores = os.cpu_count() or 1
        for library, share, count in ("torch", in_torch, cores // 4), ("jax", in_jax, cores - 2):
            for index, job in enumerate(share):
                process = f"{library} {index % max(count, 1)}"
                self._ahead[job] = process, self.submit(process, _prepare, job, np.inf, True)
        wait(future for _, future in self._ahead.values())

    def run(self, name: str, mode: str, only: list[str] | None = None) -> dict[str, Any] | None:
        """Returns each contender's median milliseconds for a batch, and its seconds to compile."""
        row, homes = ROWS[name], {}
        if row.suite != "gpu":  # Large rows need the memory.
            for idle in self._processes.keys() - row.contenders.keys():
                self._processes.pop(idle).shutdown()
        ready, to_beat = {}, np.inf
        for contender in _contenders(name, only):
            job, limit = (name, mode, contender), 3 * to_beat if is_peer(contender) else np.inf
            homes[contender], future = self._ahead.pop(job, None) or (
                contender,
                self.submit(contender, _prepare, job, limit, False),
            )
            if result := future.result():
                ready[contender], seconds = result[:2], result[2]
                to_beat = min(to_beat, seconds) if is_peer(contender) else to_beat

        def ask(contender: str, fn: Any) -> Any:
            return self.submit(homes[contender], fn, (name, mode, contender)).result()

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
                    seen.append(ask(contender, _time))
        milliseconds = {contender: 1e3 * statistics.median(x) for contender, x in times.items()}
        result = {"ms": milliseconds, "first_call_seconds": ready[OURS][0]}
        if speed_up(milliseconds) < 1:
            result["profile"] = ask(OURS, _profile)
        return result

    def close(self) -> None:
        while self._processes:
            self._processes.popitem()[1].shutdown()


def _contenders(name: str, only: list[str] | None) -> list[str]:
    return [x for x in ROWS[name].contenders if not only or x in only]


def is_peer(contender: str) -> bool:
    return contender != SORTED and not contender.startswith(OURS)


def fastest_peer(ms: dict[str, float]) -> str:
    """Whom jaxseq has to beat: itself, if it ran alone."""
    return min(filter(is_peer, ms), key=ms.__getitem__, default=OURS)


def speed_up(ms: dict[str, float]) -> float:
    return ms[fastest_peer(ms)] / ms[OURS]


def _check(name: str, digests: dict[str, Any], dtype: str) -> None:
    ours = digests[OURS]
    tolerance = 0.01 if dtype == "float32" else 0.1
    for contender, theirs in digests.items():
        if theirs is not None:
            error = np.linalg.norm(ours - theirs) / np.linalg.norm(theirs)
            if not error < tolerance:
                raise AssertionError(f"{name}: {contender} differs from {OURS} by {error:.2g}.")


def _prepare(job: Job, limit: float, keep_others: bool) -> tuple[float, Any, float] | None:
    """Warms a contender up, unless its first batch takes more than `limit` seconds when warm."""
    warnings.simplefilter("ignore")
    if not keep_others:
        _runners.clear()
    name, mode, contender = job
    row = ROWS[name]
    module, function = row.contenders[contender].split(".")
    try:
        build = getattr(importlib.import_module(f"benchmarks.contenders.{module}"), function)
    except ModuleNotFoundError as error:
        print(f"{contender} sits out: {error}.")
        return None
    if (runner := build(*row.arguments, row.workload, mode == "train")) is None:
        return None
    _runners[job], warm_up = runner, runner.calls[runner.warm_up]
    if not warm_up:
        return 0.0, None, np.inf
    began, result = time.perf_counter(), warm_up[0]()
    first_call = time.perf_counter() - began
    if (seconds := min(timeit.repeat(warm_up[0], number=1, repeat=1 + (first_call < 2)))) > limit:
        return None
    for call in warm_up[1:]:
        call()
    return first_call, runner.digest and np.asarray(runner.digest(result), np.float64), seconds


def _profile(job: Job) -> dict[str, float] | None:
    import jax  # The other contenders' processes do without it.

    from benchmarks.profile import profile

    return profile(_runners[job].calls) if jax.default_backend() == "cpu" else None


def _time(job: Job) -> float:
    calls = _runners[job].calls
    began = time.perf_counter()
    count = 0
    while count == 0 or time.perf_counter() - began < _TURN_SECONDS:
        for call in calls:
            call()
        count += len(calls)
    return (time.perf_counter() - began) / count
