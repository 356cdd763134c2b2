"""For GPUs and TPUs: a lane for each sequence, and both directions in the same operations."""

from collections.abc import Sequence
from functools import partial
from typing import Any, TypeVar

import jax
from jax import lax
from jaxtyping import Array

from jaxseq.core.loops import count_blocks, known, power_of_two
from jaxseq.core.numerics import index_tree, stack_trees
from jaxseq.recurrent.backends.schedule import Plan, Schedule, Step
from jaxseq.recurrent.backends.sweep import Sweep, SweepKernel
from jaxseq.recurrent.inputs import Recurrence, Rows, State

T = TypeVar("T")


class AcceleratorRecurrence(SweepKernel):
    def run(self, sweep: Sweep[T], layer: Recurrence, *extras: Sequence[Any]) -> list[T]:
        plan = _plan(layer)
        run = partial(sweep, plan, Schedule.of(layer.segments, plan.lanes), layer.x)
        if len(layer.cells) == 1:
            return list(map(run, layer.directions, *extras))
        results = jax.vmap(run)(*map(stack_trees, (layer.directions, *extras)))
        return [index_tree(results, direction) for direction in range(len(layer.cells))]


def _plan(layer: Recurrence) -> Plan:
    # Each trip of a loop with a traced count waits for the host. A bound on the lengths removes
    # that loop. Without one, each trip takes several steps.
    if layer.max_length is not None:
        return _AcceleratorPlan(layer.batch, layer.max_length, single_chunk=True)
    mean_length = count_blocks(known(layer.rows, 4096), known(layer.batch, 64))
    return _AcceleratorPlan(layer.batch, power_of_two(mean_length, 1, 16))


class _AcceleratorPlan(Plan):
    def scan(
        self, step: Step, state: State, xs: Rows, busy_steps: Array, reverse: bool
    ) -> tuple[State, Rows]:
        # Idle steps run too, since a branch would wait for the host.
        return lax.scan(
            lambda s, x: step.run(s, step.fetch(x)), state, xs, reverse=reverse, unroll=8
        )
