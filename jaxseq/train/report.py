"""What people see of a run: a progress bar, a line for each epoch, and learning curves."""

import io
from typing import Any

import jax
import rich
from matplotlib.figure import Figure
from rich import progress

from jaxseq.train.writing import discard_output, printable


def progress_bar() -> progress.Progress:
    """A bar over steps, with a `status` field."""
    return progress.Progress(
        progress.TextColumn("{task.description}"),
        progress.BarColumn(),
        progress.TextColumn("{task.fields[status]}"),
        progress.TimeRemainingColumn(),
        refresh_per_second=2,
        transient=True,
        disable=jax.process_index() > 0 or not rich.get_console().is_terminal,
    )


def say(text: str) -> None:
    """Prints once for all hosts. Training goes on if nobody reads this, as after `| head`."""
    if jax.process_index() == 0:
        try:
            print(printable(text), flush=True)
        except OSError:
            discard_output()


def describe(metrics: dict[str, float]) -> str:
    return ", ".join(f"{name.replace('_', ' ')} {value:.4f}" for name, value in metrics.items())


def plot_curves(log: list[dict[str, Any]]) -> bytes:
    """The training loss and the dev metrics by epoch, as a PNG."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    scored = [x for x in log if "dev" in x]
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot([x["epoch"] for x in log], [x["loss"] for x in log], marker=".")
    left.set(xlabel="epoch", title="training loss")
    for name in scored[0]["dev"]:
        right.plot(
            [x["epoch"] for x in scored], [x["dev"][name] for x in scored], marker=".", label=name
        )
    right.set(xlabel="epoch", title="dev")
    right.legend()
    figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
