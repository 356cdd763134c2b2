"""A trained model as ONNX, with all that it takes to use it elsewhere."""

import json
from typing import Any

import jax
from onnx import ModelProto, helper

from jaxseq.onnx import ExportError, export
from jaxseq.ragged.array import Ragged, unchecked
from jaxseq.train.errors import UserError
from jaxseq.train.inputs import Inputs
from jaxseq.train.tasks import Task


def export_model(task: Task, model: Any) -> ModelProto:
    """Returns the model's `predict`, with the config and the run's JSON files as metadata."""

    def predict(inputs: dict[str, Ragged]) -> Any:
        return model.predict(task.inputs.from_exported(inputs))

    try:
        proto = export(predict, _symbolic(task.inputs))
    except ExportError as error:
        raise UserError(f"cannot export the model: {error}") from error
    for output in proto.graph.output:  # The exporter names them by their place in the pair.
        name = output.name.replace("output.0", "output").replace("output.1", "probabilities")
        proto.graph.node.append(helper.make_node("Identity", [output.name], [name]))
        output.name = name
    metadata = {
        "vocabularies": {name: x.tokens for name, x in task.vocabularies.items()},
        "config": task.config.model_dump(exclude={"data": {"train", "dev", "test"}}),
    }
    for key, value in (metadata | task.inputs.assets).items():
        proto.metadata_props.add(key=key, value=json.dumps(value))
    return proto


def _symbolic(inputs: Inputs) -> dict[str, Ragged]:
    """Batches of any size. Fields share the axes that have the same name."""
    scope, (token, dtype) = jax.export.SymbolicScope(), inputs.token_type
    outer = ["batch", *["sentences"] * (inputs.depths["tokens"] - 1), "tokens"]
    axes = {"tokens": outer, "characters": [*outer, "characters"], "starts": ["batch", "words"]}
    fields = {}
    for name in inputs.depths:
        *levels, rows = (jax.export.symbolic_shape(axis, scope=scope) for axis in axes[name])
        field: Any = jax.ShapeDtypeStruct((*rows, *token), dtype)
        for shape in reversed(levels):
            field = unchecked(field, jax.ShapeDtypeStruct(shape, "int32"))
        fields[name] = field
    return fields
