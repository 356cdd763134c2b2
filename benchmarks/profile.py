"""Says where a JAX contender's time goes on a CPU."""

import re
import resource
import tempfile
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

# By the names that XLA gives its operations. The first match counts.
_KINDS = {
    "Products and sums": r"ynn_fusion|dot",
    "Clearing and copying": r"broadcast(_fusion)?(\.|$)|^(wrapped_)?(copy|concatenate)(\.|$)",
    "Other operations": r"",
}
_CONTROL_FLOW = "while", "cond", "call"


def profile(calls: list[Callable[[], Any]]) -> dict[str, float]:
    """A mean call's milliseconds in each kind of operation, its operations and its page faults."""
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    for call in calls:
        call()
    totals = Counter({"Page faults": resource.getrusage(resource.RUSAGE_SELF).ru_minflt - faults})
    with tempfile.TemporaryDirectory() as folder:
        with jax.profiler.trace(folder):
            for call in calls:
                call()
        trace = jax.profiler.ProfileData.from_file(str(next(Path(folder).rglob("*.xplane.pb"))))
    for event in (x for plane in trace.planes for line in plane.lines for x in line.events):
        if "hlo_op" in dict(event.stats) and not event.name.startswith(_CONTROL_FLOW):
            kind = next(kind for kind, names in _KINDS.items() if re.search(names, event.name))
            totals.update({kind: event.duration_ns / 1e6, "Operations": 1})
    return {name: totals[name] / len(calls) for name in (*_KINDS, "Operations", "Page faults")}
