"""What people see of a run: a progress bar, a line for each epoch, and tables of scores."""

import jax
import rich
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


def table(rows: dict[str, dict[str, float]]) -> str:
    """The scores of each label, in columns."""
    names = list(map(printable, rows))
    width = max(map(len, ["label", *names]))
    lines = [f"{'label':{width}}  precision  recall      f1  support\n"]
    for name, x in zip(names, rows.values(), strict=True):
        numbers = f"{x['precision']:9.4f}  {x['recall']:6.4f}  {x['f1']:6.4f}  {x['support']:7}"
        lines.append(f"{name:{width}}  {numbers}\n")
    return "".join(lines)
