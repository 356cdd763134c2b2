"""PyTorch and Transformers on the speech rows."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import audio
from benchmarks.workloads import Runner, Workload, mask_of


def _runner(train: bool, apply: Callable[..., torch.Tensor], batches: list[Any]) -> Runner:
    """Times `apply(floats, *others)`, or the gradient of its outputs' squares for `floats`."""

    def run(floats: list[torch.Tensor], *others: Any) -> Any:
        with torch.inference_mode(not train):
            y = apply(floats, *others)
        if not train:
            return [y]
        loss = y.sum() if y.ndim == 1 else y.square().sum()
        return torch.autograd.grad(loss, floats, materialize_grads=True)

    return Runner([partial(run, *batch) for batch in batches], audio.sizes)


def _floats(*arrays: np.ndarray) -> list[torch.Tensor]:
    return [torch.tensor(np.ascontiguousarray(x), requires_grad=True) for x in arrays]


def conv(workload: Workload, train: bool) -> Runner:
    """The features come first, as PyTorch wants them, so it transposes nothing."""
    conv = audio.convolution(workload)

    def apply(floats: list[torch.Tensor], mask: torch.Tensor) -> torch.Tensor:
        x, kernel, bias = floats
        y = functional.conv1d(x * mask, kernel, bias, conv.stride, conv.padding, 1, conv.groups)
        return y * mask[..., :: conv.stride]

    batches = [
        (_floats(x.swapaxes(1, 2), conv.kernel.T, conv.bias), torch.tensor(mask_of(n))[:, None])
        for (x,), (n,) in audio.batches(workload)
    ]
    return _runner(train, apply, batches)


def scan(workload: Workload, train: bool) -> Runner:
    def apply(floats: list[torch.Tensor]) -> torch.Tensor:
        states = [torch.zeros(())]
        for a, b in zip(*(x.unbind(1) for x in floats), strict=True):
            states.append(torch.addcmul(b, a, states[-1]))
        return torch.stack(states[1:], 1)

    return _runner(train, apply, [(_floats(*batch.arrays),) for batch in audio.batches(workload)])


def ctc(workload: Workload, train: bool) -> Runner:
    def apply(floats: list[torch.Tensor], *others: torch.Tensor) -> torch.Tensor:
        log_probs = floats[0].log_softmax(2).transpose(0, 1)
        return functional.ctc_loss(log_probs, *others, reduction="none")

    batches = [
        (_floats(logits), *(torch.tensor(x).long() for x in (labels, *lengths)))
        for (logits, labels), lengths in audio.batches(workload)
    ]
    return _runner(train, apply, batches)


def wav2vec2_one_by_one(workload: Workload, train: bool) -> Runner:
    """The only way in which Transformers gives each waveform its own answer."""
    model = _wav2vec2()

    def apply(_: Any, waveforms: list[torch.Tensor]) -> torch.Tensor:
        return torch.cat([model(x[None]).logits[0] for x in waveforms])

    waveforms = list(map(torch.tensor, audio.waveforms(workload)))
    return _runner(train, apply, [(list(model.parameters()), waveforms)])


def wav2vec2_padded(workload: Workload, train: bool) -> Runner:
    """The padding changes its answers, so they are not compared."""
    model, waveforms = _wav2vec2(), list(map(torch.tensor, audio.waveforms(workload)))
    batch = list(model.parameters()), torch.nn.utils.rnn.pad_sequence(waveforms, batch_first=True)
    return _runner(train, lambda _, x: model(x).logits, [batch])._replace(digest=None)


def _wav2vec2() -> torch.nn.Module:
    import transformers

    transformers.logging.set_verbosity_error()
    return transformers.Wav2Vec2ForCTC.from_pretrained(audio.MODEL)
