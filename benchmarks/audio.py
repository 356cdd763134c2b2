"""The inputs of the speech rows, which every contender gets alike.

A workload's lengths are LibriSpeech's, in frames of 10 ms.
"""

from typing import Any, NamedTuple

import numpy as np

from benchmarks.workloads import Workload, mask_of

MODEL = "facebook/wav2vec2-base-960h"
CLASSES = 32


class Batch(NamedTuple):
    """Arrays `[batch, time, ...]` that are padded with zeros, and the lengths of each."""

    arrays: list[np.ndarray]
    lengths: list[np.ndarray]


class Convolution(NamedTuple):
    kernel: np.ndarray
    """In Flax's layout."""
    bias: np.ndarray
    stride: int
    padding: int
    groups: int


def convolution(workload: Workload) -> Convolution:
    """A Conformer's subsampling convolution, or its depthwise one."""
    width = workload.width
    size, stride, groups = (3, 2, 1) if workload.kind == "strided" else (31, 1, width)
    kernel = workload.weight("kernel", (size, width // groups, width))
    return Convolution(kernel, workload.weight("bias", (width,)), stride, size // 2, groups)


def batches(workload: Workload) -> list[Batch]:
    """The tokens of a convolution, the `a` and `b` of a scan, or CTC's logits and labels."""
    if workload.kind != "ctc":
        scans = workload.kind == "scan"
        return [
            Batch([np.abs(np.tanh(x)), x], [n, n]) if scans else Batch([x], [n])
            for x, n in workload.batches()
        ]
    rng, found = np.random.default_rng(1), []
    for lengths in workload.lengths:
        frames, characters = lengths // 2, lengths // 7  # 50 and 14 a second.
        logits = rng.standard_normal((*mask_of(frames).shape, CLASSES), np.float32)
        labels = rng.integers(1, CLASSES, mask_of(characters).shape, np.int32)
        found.append(Batch([logits, labels * mask_of(characters)], [frames, characters]))
    return found


def waveforms(workload: Workload) -> list[np.ndarray]:
    """One batch of noise at 16 kHz."""
    rng = np.random.default_rng(1)
    return [rng.standard_normal(160 * frames, np.float32) for frames in workload.lengths[0]]


def sizes(arrays: Any) -> np.ndarray:
    """The norm of all of `arrays`, which depends neither on their layout nor on zero padding."""
    return np.sqrt(sum(np.square(np.asarray(x, np.float64)).sum() for x in arrays))
