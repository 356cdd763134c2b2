"""A trained model with its vocabularies: predicts, evaluates and exports."""

import json
import os
from collections.abc import Sequence
from typing import Any

import jax
from flax import nnx

from jaxseq.interop import upgrade_state
from jaxseq.ragged.array import unchecked
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.readers import Example, read_held_out, to_example
from jaxseq.train.readers.lines import Malformed, Record
from jaxseq.train.shapes import Shapes
from jaxseq.train.tasks import TASKS, Task

Weights = dict[str, Any]
_BATCH_SIZE = 128
_LEAST_CAPACITY = 32


class Network:
    """A task's NNX model, as a pure function of named weights."""

    def __init__(self, task: Task) -> None:
        self._task = task
        self._graph, state = nnx.split(nnx.eval_shape(self._build))
        params, self._streams = nnx.split_state(state, nnx.Param, ...)
        self._tree = jax.tree.structure(params)
        self.shapes = _by_name(params)
        self.batch_shapes = Shapes(least=_LEAST_CAPACITY)
        self.predict = jax.jit(lambda weights, inputs: self.bind(weights).predict(inputs))

    def draw(self) -> Weights:
        """The initial weights, which the config's seed decides."""
        return jax.jit(lambda: _by_name(nnx.state(self._build(), nnx.Param)))()

    def read(self, folder: RunFolder) -> Weights:
        """A run's best weights, under today's names whatever its format."""
        weights = folder.weights()
        try:
            return upgrade_state(weights, self.shapes)
        except ValueError as error:
            cause = str(error).removeprefix("upgrade_state: ")
            raise UserError(
                f"{folder.path}: best.safetensors does not fit run.json and vocabularies.json: "
                + cause.replace("`like`", "the model").replace("`saved`", "the file")
            ) from None

    def bind(self, weights: Weights) -> Any:
        """The model with these weights. Its own random streams are unset: pass it `rngs`."""
        params = jax.tree.unflatten(self._tree, [weights[name] for name in self.shapes])
        return nnx.merge(self._graph, params, self._streams)

    def _build(self) -> Any:
        return self._task.build(nnx.Rngs(self._task.config.train.seed))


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
        """Returns a label, or a list of them, for each of `[count]` strings or lists of tokens."""
        if isinstance(texts, str):
            raise TypeError("predict: `texts` must be a list of texts, got one string.")
        records = (Record(index, text, None) for index, text in enumerate(texts))
        try:
            return self.run([to_example(x, self.task.config, labelled=False) for x in records])
        except Malformed as error:
            raise UserError("predict: text {}: {}.".format(*error.args)) from None

    def evaluate(
        self, path: str | os.PathLike[str], *, file_format: str | None = None
    ) -> dict[str, float]:
        """Returns the task's metrics on a labelled file, whose suffix `file_format` overrides."""
        config, trained = self.task.config, self.task.trained_labels
        return self.score(read_held_out(os.fspath(path), config, trained, file_format=file_format))

    def export(self) -> Any:
        """Returns an ONNX `ModelProto`, with the vocabularies and the config in its metadata."""
        from jaxseq.onnx import export  # It is an optional extra.

        scope = jax.export.SymbolicScope()
        inputs: dict[str, Any] = {}
        for name, depth in self.task.input_levels.items():
            axes = ["batch", *["sentences"] * (self.task.levels - 1), "tokens", "characters"]
            shapes = [jax.export.symbolic_shape(axis, scope=scope) for axis in axes[: depth + 1]]
            *lengths, inputs[name] = (jax.ShapeDtypeStruct(shape, "int32") for shape in shapes)
            for level in reversed(lengths):
                inputs[name] = unchecked(inputs[name], level)
        proto = export(lambda inputs: self._network.bind(self.weights).predict(inputs), inputs)
        vocabularies = {name: x.tokens for name, x in self.task.vocabularies.items()}
        config = self.task.config.model_dump(exclude={"data": {"train", "dev", "test"}})
        for key, value in (("vocabularies", vocabularies), ("config", config)):
            proto.metadata_props.add(key=key, value=json.dumps(value))
        return proto

    def run(self, examples: Sequence[Example]) -> list[Any]:
        """Predicts for examples, in their order."""
        if not examples:
            return []
        batch_size = min(_BATCH_SIZE, 1 << (len(examples) - 1).bit_length())
        predictions = []
        batcher = self.task.batcher(
            examples, batch_size, training=False, seed=None, shapes=self._network.batch_shapes
        )
        for batch in batcher.epoch(0):
            outputs = self._network.predict(self.weights, batch.data)
            predictions += self.task.read(outputs)[: batch.mask.sum()]
        return predictions

    def score(self, examples: Sequence[Example]) -> dict[str, float]:
        return self.task.score(examples, self.run(examples))


def load_run(path: str | os.PathLike[str]) -> Predictor:
    """Loads the best weights from a folder of `jaxseq train`, to predict on `[count]` texts."""
    folder = RunFolder(path)
    config = folder.config()
    task = TASKS[config.task](config, folder.vocabularies())
    network = Network(task)
    return Predictor(task, network, network.read(folder))


def _by_name(params: nnx.State) -> Weights:
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }
