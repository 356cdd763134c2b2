"""PyTorch: packed, padded, compiled, and with batches sorted and split by hand."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

from benchmarks.workloads import Runner, Workload, mask_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# As JAX does by default.
torch.set_flush_denormal(True)
torch.set_float32_matmul_precision("high" if DEVICE == "cuda" else "highest")

pack = partial(torch.nn.utils.rnn.pack_padded_sequence, batch_first=True, enforce_sorted=False)


def pad(packed: Any) -> Any:
    return torch.nn.utils.rnn.pad_packed_sequence(packed, batch_first=True)[0]


def tensor(x: Any) -> Any:
    return torch.tensor(x, device=DEVICE)


def waited(fn: Callable[..., Any], *args: Any) -> Callable[[], Any]:
    def call() -> Any:
        result = fn(*args)
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return result

    return call


def build_module(workload: Workload, nested: bool = True) -> Any:
    width = workload.width
    options = {"batch_first": True, "dropout": workload.dropout}
    if workload.recurrent:
        kind = getattr(torch.nn, workload.kind.upper())
        module = kind(
            width, width, workload.layers, bidirectional=workload.bidirectional, **options
        )
    elif workload.kind == "encoder":
        layer = torch.nn.TransformerEncoderLayer(width, workload.heads, 4 * width, **options)
        module = torch.nn.TransformerEncoder(layer, workload.layers, enable_nested_tensor=nested)
    else:
        layer = torch.nn.TransformerDecoderLayer(width, workload.heads, 4 * width, **options)
        module = torch.nn.TransformerDecoder(layer, workload.layers)
    state = {key: workload.weight(key, x.shape) for key, x in module.state_dict().items()}
    module.load_state_dict({key: torch.tensor(x) for key, x in state.items()})
    return module.to(DEVICE, getattr(torch, workload.dtype))


def run_padded(workload: Workload, module: Any, x: Any, padding: Any) -> Any:
    if workload.recurrent:
        return module(x)[0]
    if workload.kind == "encoder":
        return module(x, src_key_padding_mask=padding)
    future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool, device=x.device).triu(1)
    return module(x, x, future, memory_key_padding_mask=padding, tgt_is_causal=True)


def packed(workload: Workload, train: bool) -> Runner | None:
    """A `PackedSequence` that is made beforehand, or an encoder's nested fast path."""
    if not workload.recurrent:
        return None if train or workload.kind == "decoder" else padded(workload, train, nested=True)
    module = build_module(workload)
    direction = tensor(workload.direction)
    batches = [pack(_cast(workload, x), lengths.tolist()) for x, lengths in workload.batches()]
    return runner(
        workload,
        train,
        module,
        lambda x: module(x)[0],
        lambda y, _: (y.data * direction).sum(),
        batches,
    )


def padded(
    workload: Workload, train: bool, nested: bool = False, wrap: Any = lambda fn: fn, parts: int = 1
) -> Runner:
    module = build_module(workload, nested)
    direction = tensor(workload.direction)
    run = wrap(partial(run_padded, workload, module))

    def split(x: np.ndarray, lengths: np.ndarray) -> list[Any]:
        order = np.argsort(lengths) if parts > 1 else np.arange(len(lengths))
        groups = [rows for rows in np.array_split(order, parts) if len(rows)]
        return [
            (_cast(workload, x[i, : lengths[i].max()]), tensor(~mask_of(lengths[i])))
            for i in groups
        ]

    def loss(ys: Any, batch: Any) -> Any:
        return sum(
            ((y * direction).sum(2) * ~padding).sum()
            for y, (_, padding) in zip(ys, batch, strict=True)
        )

    batches = [split(*batch) for batch in workload.batches()]
    timed = runner(
        workload, train, module, lambda batch: [run(*part) for part in batch], loss, batches
    )
    # A backward direction that starts in the padding gives other results.
    return timed._replace(digest=None) if workload.directions == 2 or parts > 1 else timed


hand_sorted = partial(padded, parts=4)
compiled = partial(padded, wrap=partial(torch.compile, dynamic=True))


def _cast(workload: Workload, x: np.ndarray) -> Any:
    return tensor(x).to(getattr(torch, workload.dtype))


def runner(
    workload: Workload, train: bool, module: Any, apply: Any, loss: Any, batches: Any
) -> Runner:
    def run(batch: Any) -> Any:
        with torch.inference_mode(not train):
            y = apply(batch)
            return torch.autograd.grad(loss(y, batch), list(module.parameters())) if train else y

    def digest(result: Any) -> Any:
        if train:
            return workload.gradient_size([x.float().cpu() for x in result])
        y = result[0] if isinstance(result, list) else pad(result)
        return y.float().cpu().numpy()[mask_of(workload.lengths[0])]

    module.train(train)
    return Runner([waited(run, batch) for batch in batches], digest)
