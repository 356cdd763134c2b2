"""The one engine: it runs any cell over flat rows, in one direction or two."""

import dataclasses

from jaxseq.core.backends import Implementation, Operation
from jaxseq.recurrent.backends.accelerator import AcceleratorRecurrence
from jaxseq.recurrent.backends.cpu import CpuRecurrence
from jaxseq.recurrent.backends.reference import ReferenceRecurrence
from jaxseq.recurrent.inputs import Recurrence, Results, alike

RECURRENCE: Operation[Recurrence, Results] = Operation(
    "recurrence",
    {
        "reference": ReferenceRecurrence(),
        "narrow": CpuRecurrence(),
        "wide": AcceleratorRecurrence(),
    },
)


def run_recurrence(layer: Recurrence, implementation: Implementation) -> Results:
    """Returns the outputs and the final states of each direction."""
    if 0 in (layer.rows, layer.batch, layer.max_length):
        return RECURRENCE.backends["reference"](layer)
    if alike(*zip(layer.cells, layer.initial, strict=True)):
        return RECURRENCE(layer, implementation)
    # Back ends may stack the directions, so cells of different kinds or sizes run one at a time.
    parts = (
        dataclasses.replace(layer, cells=(cell,), initial=(state,), reverse=(reverse,))
        for cell, state, reverse in zip(layer.cells, layer.initial, layer.reverse, strict=True)
    )
    return tuple(RECURRENCE(part, implementation)[0] for part in parts)
