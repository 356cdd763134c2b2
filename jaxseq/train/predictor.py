"""A trained model with its vocabularies: predicts, evaluates and exports."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jax

from jaxseq.train.batches import Batches
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.inputs import inputs_for
from jaxseq.train.network import Network, Weights
from jaxseq.train.readers import Example, check_all, read_held_out, to_example
from jaxseq.train.readers.lines import Malformed, Record
from jaxseq.train.tasks import TASKS, Answer, Task
from jaxseq.train.writing import replace_file

_BATCH_SIZE = 128


class Predictor:
    """What `load_run` returns: it maps `[count]` texts to their labels.

    Attributes:
        task: The config and vocabularies, as `task.config` and `task.vocabularies`.
        weights: The arrays of the model, by name.
    """

    def __init__(self, task: Task, network: Network, weights: Weights) -> None:
        self.task, self._network = task, network
        self.weights = jax.device_put(weights, jax.local_devices()[0])

    def predict(self, texts: Sequence[Any]) -> list[Any]:
        """Returns a label, or a list of them, for each of `[count]` texts.

        A text is a string or a list of tokens. A series is a list, or an array `[time, features]`.
        """
        return [answer["prediction"] for answer in self.predict_with_scores(texts)]

    def predict_with_scores(
        self, texts: Sequence[Any], *, top_k: int | None = None
    ) -> list[dict[str, Any]]:
        """Returns what `jaxseq predict` prints for each of `[count]` texts, but for its `line`.

        That is `tokens`, `prediction` and `probability`, and an entity tagger's `spans`. With
        `top_k`, a classifier adds that many of its likeliest labels as `top`.
        """
        if isinstance(texts, str):
            raise TypeError("predict: `texts` must be a list of texts, got one string.")
        records = (Record(index, text, None) for index, text in enumerate(texts))
        try:
            examples = [to_example(x, self.task.config, labelled=False) for x in records]
            for example in examples:
                self.task.inputs.check(example)
        except Malformed as error:
            raise UserError("predict: text {}: {}.".format(*error.args)) from None
        return self.answer(examples, top_k)

    def evaluate(
        self,
        path: str | os.PathLike[str],
        *,
        file_format: str | None = None,
        by_label: bool = False,
        confusion: str | os.PathLike[str] | None = None,
    ) -> dict[str, Any]:
        """Returns the task's metrics on a labelled file.

        Args:
            path: The file.
            file_format: Overrides its suffix.
            by_label: Adds `by_label`, with each label's `precision`, `recall`, `f1` and `support`.
            confusion: A `.png` file in which to draw the confusion matrix.
        """
        task, path = self.task, os.fspath(path)
        if confusion is not None and Path(confusion).suffix.lower() != ".png":
            raise UserError(f"{confusion}: the name of the picture must end with .png.")
        if by_label or confusion is not None:
            task.pairs([], [])  # A task that has none refuses before any work is done.
        examples = read_held_out(path, task.config, task.trained_labels, file_format=file_format)
        check_all(path, examples, task.inputs.check)
        predictions = self.run(examples)
        metrics: dict[str, Any] = task.score(examples, predictions)
        if by_label:
            table = task.tally(examples, predictions).by_label()
            metrics["by_label"] = {label: scores._asdict() for label, scores in table.items()}
        if confusion is not None:
            from jaxseq.train.plots import plot_confusion  # Matplotlib is slow to import.

            replace_file(Path(confusion), plot_confusion(task.pairs(examples, predictions)))
        return metrics

    def export(self) -> Any:
        """Returns an ONNX `ModelProto`, with the vocabularies and the config in its metadata."""
        from jaxseq.train.exporting import export_model  # It needs an optional extra.

        return export_model(self.task, self._network.bind(self.weights))

    def answer(self, examples: Sequence[Example], top_k: int | None = None) -> list[Answer]:
        """Answers examples that have been read and checked, in their order."""
        if top_k is not None and self.task.config.task != "classification":
            raise UserError("the top labels (--top-k) are for a classifier only.")
        if top_k is not None and top_k < 1:
            raise UserError(f"the number of top labels (--top-k) must be at least 1, got {top_k}.")
        if not examples:
            return []
        inputs, answers = self.task.inputs, []
        batch_size = min(_BATCH_SIZE, 1 << (len(examples) - 1).bit_length())
        rows = list(map(inputs.encode, examples))
        batches = Batches(rows, inputs.depths, batch_size, shapes=self._network.batch_shapes)
        for indices in batches.plan(0):
            outputs = self._network.predict(self.weights, batches.gather(indices).data)
            ids, probabilities = jax.device_get(outputs)
            batch = [examples[index] for index in indices if index >= 0]
            answers += self.task.read(batch, ids, probabilities, top_k)
        return [{"tokens": x.tokens} | answer for x, answer in zip(examples, answers, strict=True)]

    def run(self, examples: Sequence[Example]) -> list[Any]:
        """The predictions alone."""
        return [answer["prediction"] for answer in self.answer(examples)]

    def score(self, examples: Sequence[Example]) -> dict[str, float]:
        return self.task.score(examples, self.run(examples))


def load_run(path: str | os.PathLike[str]) -> Predictor:
    """Loads the best weights from a folder of `jaxseq train`, to predict on `[count]` texts."""
    folder = RunFolder(path)
    config, vocabularies = folder.config(), folder.vocabularies()
    weights = folder.weights()  # It checks the files that are read below.
    kind, inputs = TASKS[config.task], inputs_for(config)
    assets = {name: folder.read_json(f"{name}.json") for name in inputs.asset_names}
    task = kind(inputs(config, kind.levels, vocabularies, assets), vocabularies["labels"])
    network = Network(task)
    return Predictor(task, network, network.adopt(weights, folder))
