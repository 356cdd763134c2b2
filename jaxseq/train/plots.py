"""Pictures of a run and of its mistakes, as PNG files."""

import io
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from jaxseq.train.metrics import Tally
from jaxseq.train.writing import printable

_MOST_LABELS, _MOST_LABELS_WITH_COUNTS, _LONGEST_LABEL = 100, 30, 30


def plot_curves(log: list[dict[str, Any]]) -> bytes:
    """The training loss and the dev metrics by epoch."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    left, right = figure.subplots(1, 2, sharex=True)
    left.plot([x["epoch"] for x in log], [x["loss"] for x in log], marker=".")
    left.set(xlabel="epoch", title="training loss")
    for name in log[-1]["dev"]:
        scored = {x["epoch"]: x["dev"][name] for x in log if name in x.get("dev", ())}
        right.plot(list(scored), list(scored.values()), marker=".", label=name)
    right.set(xlabel="epoch", title="dev")
    right.legend()
    return _png(figure)


def confusion_matrix(pairs: Sequence[tuple[str, str]]) -> tuple[list[str], np.ndarray]:
    """Labels, commonest first, and counts `[true, predicted]`. Rare labels share the last place."""
    labels = list(Tally.of_pairs(pairs).by_label())
    places = {label: min(index, _MOST_LABELS - 1) for index, label in enumerate(labels)}
    if len(labels) > _MOST_LABELS:
        labels[_MOST_LABELS - 1 :] = [f"({len(labels) - _MOST_LABELS + 1} others)"]
    counts = np.zeros((len(labels), len(labels)), int)
    for (true, predicted), count in Counter(pairs).items():
        counts[places[true], places[predicted]] += count
    return labels, counts


def plot_confusion(pairs: Sequence[tuple[str, str]]) -> bytes:
    """How often each true label got each prediction. A cell's shade is its share of its row."""
    labels, counts = confusion_matrix(pairs)
    shares = counts / counts.sum(1, keepdims=True).clip(min=1)
    has_counts = len(labels) <= _MOST_LABELS_WITH_COUNTS
    inches = 3.5 + len(labels) * (0.42 if has_counts else 0.16)
    figure = Figure(figsize=(inches, inches), layout="constrained")
    axes = figure.subplots()
    axes.set(xlabel="predicted", ylabel="true")
    if labels:
        axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    names = [printable(label)[:_LONGEST_LABEL] for label in labels]
    axes.set_xticks(range(len(names)), names, rotation=90, parse_math=False)
    axes.set_yticks(range(len(names)), names, parse_math=False)
    for row, column in np.argwhere(counts).tolist() if has_counts else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", size=8, color=colour)
    return _png(figure)


def _png(figure: Figure) -> bytes:
    with warnings.catch_warnings():  # The picture itself shows a box for such a character.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(image := io.BytesIO(), format="png")
    return image.getvalue()
