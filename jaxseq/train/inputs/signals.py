"""Series of frames of numbers, scaled by the statistics of the training set."""

import functools
from collections.abc import Sequence
from typing import Any, Self

import numpy as np
from flax import nnx

from jaxseq import Ragged
from jaxseq.train.config import Config
from jaxseq.train.encoders import drop_tokens
from jaxseq.train.errors import UserError
from jaxseq.train.inputs.base import Inputs
from jaxseq.train.readers import Example
from jaxseq.train.readers.lines import Malformed

_MOST_DEVIATIONS = 1e15  # The square of a larger number might overflow inside the model.
_MOST_MEAN_TO_SCALE = 1e5  # Beyond this, float32 rounds a number by over 1% of its deviation.


class FrameEmbedder(nnx.Module):
    """Passes scaled frames on. A dropped one becomes zero, which is the mean."""

    def __init__(self, width: int, token_dropout_rate: float) -> None:
        self.out_features, self.token_dropout_rate = width, token_dropout_rate

    def __call__(self, inputs: dict[str, Ragged], rngs: nnx.Rngs | None) -> Ragged:
        return drop_tokens(inputs["tokens"], self.token_dropout_rate, rngs)


class Signals(Inputs):
    asset_names = ("scaling",)

    @classmethod
    def fit(cls, config: Config, levels: int, examples: Sequence[Example]) -> Self:
        if not (filled := [example for example in examples if example.tokens]):
            raise UserError(f"{config.data.train}: every series is empty.")
        for example in filled:
            _check_width(example, len(filled[0].tokens[0]), f"line {filled[0].line} has")
        frames = np.concatenate([np.array(example.tokens) for example in filled])
        # The deviation of a constant is rounding error, and dividing by it would amplify noise.
        scale = np.where(np.ptp(frames, axis=0) > 0, frames.std(0), 1)
        scaling = {"mean": frames.mean(0).tolist(), "scale": scale.tolist()}
        return cls(config, levels, assets={"scaling": scaling})

    @property
    def token_type(self) -> tuple[tuple[int, ...], type[np.generic]]:
        return self._scaling[0].shape, np.float32

    def check(self, example: Example) -> None:
        _check_width(example, len(self._scaling[0]), "the training set has")
        if (np.abs(self._scale(example)) > _MOST_DEVIATIONS).any():
            raise Malformed(example.line, "a number is far beyond the range of the training set")

    def encode(self, example: Example) -> dict[str, Any]:
        frames = self._scale(example).astype(np.float32)
        return {"tokens": [frames] if self.levels == 2 else frames}

    def from_exported(self, inputs: dict[str, Ragged]) -> dict[str, Ragged]:
        mean, scale = self._scaling
        for feature in np.flatnonzero(np.abs(mean) > _MOST_MEAN_TO_SCALE * scale):
            raise UserError(
                f"feature {feature} varies by {scale[feature]:.3g} around {mean[feature]:.3g}, "
                "which an exported model's float32 input cannot tell apart. Subtract an offset "
                "from it, and train again."
            )
        return {"tokens": (inputs["tokens"] - mean.astype(np.float32)) / scale.astype(np.float32)}

    def embedder(self, rngs: nnx.Rngs) -> FrameEmbedder:
        return FrameEmbedder(len(self._scaling[0]), self.config.model.token_dropout_rate)

    def join(self, tokens: Sequence[Any]) -> str:
        return f"{len(tokens)} frames"

    @functools.cached_property
    def _scaling(self) -> tuple[np.ndarray, np.ndarray]:
        return np.array(self.assets["scaling"]["mean"]), np.array(self.assets["scaling"]["scale"])

    def _scale(self, example: Example) -> np.ndarray:
        """In float64, which keeps small changes around a large mean."""
        (mean, scale), frames = self._scaling, example.tokens
        return (np.array(frames).reshape(len(frames), len(mean)) - mean) / scale


def _check_width(example: Example, width: int, reference: str) -> None:
    for frame in example.tokens[:1]:  # The reader has compared the others with this one.
        if len(frame) != width:
            raise Malformed(
                example.line, f"the frames have width {len(frame)}, but {reference} width {width}"
            )
