"""ONNX Runtime."""

import functools
import io
from typing import Any

import onnxruntime

from benchmarks.workloads import Runner, Workload, mask_of

# One arena for all sessions: with one each, four batches of 2,048 take over 12 GB.
onnxruntime.create_and_register_allocator(
    onnxruntime.OrtMemoryInfo(
        "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
    ),
    None,
)


def session_runner(workload: Workload, models: list[bytes], batches: list[Any]) -> Runner:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.add_session_config_entry("session.use_env_allocators", "1")
    open_session = functools.cache(lambda model: onnxruntime.InferenceSession(model, options))

    def call(model: bytes, batch: Any) -> Any:
        session = open_session(model)
        feed = {x.name: array for x, array in zip(session.get_inputs(), batch, strict=False)}
        return functools.partial(session.run, None, feed)

    return Runner(
        list(map(call, models, batches, strict=True)), lambda y: y[0][mask_of(workload.lengths[0])]
    )


def from_pytorch(workload: Workload, train: bool) -> Runner | None:
    """The model as PyTorch exports it."""
    import torch

    from benchmarks.contenders import pytorch

    if train or workload.dtype != "float32" or torch.cuda.is_available():
        return None

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.inner = pytorch.build_module(workload, nested=False)

        def forward(self, x: Any, lengths: Any) -> Any:
            if not workload.recurrent:
                return pytorch.run_padded(
                    workload, self.inner, x, torch.arange(x.shape[1]) >= lengths[:, None]
                )
            return pytorch.pad(self.inner(pytorch.pack(x, lengths))[0])

    def export(batch: Any) -> bytes:
        names = {"input_names": ["x", "lengths"], "output_names": ["y"]}
        axes = {"x": {1: "time"}, "y": {1: "time"}} if workload.recurrent else None
        torch.onnx.export(
            Model().eval(),
            tuple(map(torch.tensor, batch)),
            file := io.BytesIO(),
            **names,
            dynamic_axes=axes,
            dynamo=False,
        )
        return file.getvalue()

    batches = [(x, lengths.astype("int64")) for x, lengths in workload.batches()]
    # This exporter freezes the length of an attention, so each batch needs its own model.
    models = (
        [export(batches[0])] * len(batches) if workload.recurrent else list(map(export, batches))
    )
    return session_runner(workload, models, batches)
