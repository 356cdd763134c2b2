"""A task's NNX model, as a pure function of named weights."""

from typing import Any

import jax
from flax import nnx

from jaxseq.interop import upgrade_state
from jaxseq.train.batches import Shapes
from jaxseq.train.errors import UserError
from jaxseq.train.folder import RunFolder
from jaxseq.train.tasks import Task

type Weights = dict[str, Any]
PRETRAINED = "embedder.pretrained."
"""How the names of a published encoder's weights start."""
_LEAST_CAPACITY = 32


class Network:
    def __init__(self, task: Task) -> None:
        self._task = task
        self._graph, state = nnx.split(nnx.eval_shape(self._build))
        params, self._streams = nnx.split_state(state, nnx.Param, ...)
        self._tree = jax.tree.structure(params)
        self.shapes = _by_name(params)
        self.batch_shapes = Shapes(least=_LEAST_CAPACITY)
        self.predict = jax.jit(lambda weights, inputs: self.bind(weights).predict(inputs))

    def draw(self) -> Weights:
        """The initial weights: published ones, and the rest from the config's seed."""
        given = published_weights(self._task)

        def draw_the_rest() -> Weights:
            drawn = _by_name(nnx.state(self._build(), nnx.Param))
            return {name: weight for name, weight in drawn.items() if name not in given}

        return jax.jit(draw_the_rest)() | given

    def adopt(self, weights: Weights, folder: RunFolder) -> Weights:
        """Checks the weights from a folder, and gives them today's names whatever its format."""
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


def published_weights(task: Task) -> Weights:
    """The weights that fine-tuning starts from, or none."""
    start = task.inputs.start
    return {} if start is None else _by_name({"embedder": nnx.state(start, nnx.Param)})


def _by_name(params: Any) -> Weights:
    return {
        jax.tree_util.keystr(path[:-1], simple=True, separator="."): leaf
        for path, leaf in jax.tree.leaves_with_path(params)
    }
