"""wav2vec2: convolutions that turn a waveform into frames, and a Transformer encoder over them."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from jaxseq import ConvParams, Ragged, apply_conv, apply_group_norm, ctc_greedy_decode, nn
from jaxseq.models.base import Head, PretrainedModel
from jaxseq.models.calls import is_staged, next_power_of_two, run
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config
from jaxseq.models.layers import ACTIVATIONS, dropout, layer_norm, set_dropout, widen


class Wav2Vec2(PretrainedModel):
    """wav2vec2, over a `Ragged` of waveforms with samples `[]`, scaled as `normalize` scales them.

    In train mode it applies dropout, but neither SpecAugment nor LayerDrop.

    Attributes:
        convolutions: The feature extractor's layers, each with a `conv` and perhaps a `norm`.
        encoder: A `jaxseq.nn.TransformerEncoder`.
        classifier: The `nnx.Linear` of the CTC head.
        blank_id: The class of CTC's blank.
    """

    architectures: ClassVar = {"wav2vec2": {"base": "Wav2Vec2Model", "ctc": "Wav2Vec2ForCTC"}}

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, head, dtype, rngs)
        config.require("add_adapter", False)
        config.require("adapter_attn_dim", None)
        features, epsilon = config.get("hidden_size", 768), config.get("layer_norm_eps", 1e-5)
        rate, attention_rate, mlp_rate = (
            config.get(f"{site}_dropout", 0.1) for site in ("hidden", "attention", "activation")
        )
        self.blank_id = config.get("pad_token_id", 0)
        self.norm_first = config.get("do_stable_layer_norm", False)

        widths = [1, *config.get("conv_dim", [512] * 7)]
        self.convolutions = nnx.List(
            _Convolution(config, index, widths, dtype, rngs) for index in range(len(widths) - 1)
        )
        self.projection_norm = layer_norm(widths[-1], epsilon, dtype, rngs)
        self.projection = nnx.Linear(widths[-1], features, param_dtype=dtype, rngs=rngs)
        self.projection_dropout = dropout(config.get("feat_proj_dropout", 0.0), rngs)
        # Transformers writes this over the frames that SpecAugment hides. It is kept for saving.
        self.mask_embedding: nnx.Param | None = nnx.data(nnx.Param(jnp.zeros(features, dtype)))

        self.positions = _Positions(config, features, dtype)
        self.norm = layer_norm(features, epsilon, dtype, rngs)
        self.dropout = dropout(rate, rngs)
        self.encoder = nn.TransformerEncoder(
            features,
            config.get("num_attention_heads", 12),
            num_layers=config.get("num_hidden_layers", 12),
            mlp_features=config.get("intermediate_size", 3072),
            activation=config.activation("hidden_act", "gelu"),
            norm_first=self.norm_first,
            final_norm=False,
            epsilon=epsilon,
            dropout_rate=max(rate, attention_rate, mlp_rate),
            dtype=dtype,
            param_dtype=dtype,
            rngs=rngs,
        )
        set_dropout(self.encoder, attention=attention_rate, residual=rate, hidden=mlp_rate)
        if head == "ctc":
            self.head_dropout = dropout(config.get("final_dropout", 0.1), rngs)
            classes = config.get("vocab_size", 32)
            self.classifier = nnx.Linear(features, classes, param_dtype=dtype, rngs=rngs)

    def __call__(
        self, waveforms: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns each frame's logits `[classes]` or, without a head, its hidden state.

        Args:
            waveforms: Float samples. One that is too short for a frame gives none.
            deterministic: Whether to leave dropout out, whatever mode the model is in.
            rngs: For dropout, in place of the model's own.
        """
        return _call(Wav2Vec2._predict, self, waveforms, deterministic, rngs)

    def encode(
        self, waveforms: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns each frame's last hidden state `[features]`."""
        return _call(Wav2Vec2._encode, self, waveforms, deterministic, rngs)

    def normalize(self, waveforms: Ragged) -> Ragged:
        """Gives each waveform a mean of 0 and a variance of 1, if the checkpoint expects that."""
        _check(waveforms)
        if not self._companions.config("preprocessor_config.json").get("do_normalize", True):
            return waveforms
        scaled = apply_group_norm(_as_features(waveforms), num_groups=1, epsilon=1e-7)
        return scaled.with_flat_values(scaled.values[:, 0])

    def transcribe(self, waveforms: Ragged) -> list[str]:
        """Returns the text of each raw waveform, which must have the checkpoint's sampling rate."""
        if self.head != "ctc":
            raise TypeError("transcribe: this model has no CTC head.")
        logits = self(self.normalize(waveforms), deterministic=True)
        return self.detokenize(ctc_greedy_decode(logits, blank_id=self.blank_id))

    @property
    def tokenizer(self) -> Tokenizer:
        """A `tokenizers.Tokenizer` with an id for each character."""
        vocabulary = dict(self._companions.config("vocab.json"))
        if not vocabulary:
            raise FileNotFoundError("The checkpoint has no vocab.json.")
        settings = self._companions.config("tokenizer_config.json")
        settings.require("tokenizer_class", "Wav2Vec2CTCTokenizer", "Wav2Vec2Tokenizer")
        space, unknown = (
            token["content"] if isinstance(token := settings.get(name, default), dict) else token
            for name, default in (("word_delimiter_token", "|"), ("unk_token", "<unk>"))
        )
        vocabulary |= self._companions.config("added_tokens.json")
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unknown))
        tokenizer.normalizer = normalizers.Replace(" ", space)
        tokenizer.pre_tokenizer = pre_tokenizers.Split("", "isolated")
        tokenizer.decoder = decoders.Sequence([decoders.Replace(space, " "), decoders.Fuse()])
        return tokenizer

    def tokenize(self, texts: Sequence[str]) -> Ragged:
        """Returns each text's labels `[]`, for `ctc_loss`."""
        upper = self._writes_lower_case and not isinstance(texts, str)
        return super().tokenize([text.upper() for text in texts] if upper else texts)

    def detokenize(self, ids: Ragged) -> list[str]:
        """Returns the text of each sequence of labels `[]`, such as `ctc_beam_search` finds."""
        texts = [text.strip() for text in super().detokenize(ids)]
        return [text.lower() for text in texts] if self._writes_lower_case else texts

    @property
    def _writes_lower_case(self) -> bool:
        return self._companions.config("tokenizer_config.json").get("do_lower_case", False)

    def _encode(self, waveforms: Ragged, **noise: Any) -> Ragged:
        x = _as_features(waveforms)
        for convolution in self.convolutions:
            x = convolution(x)
        x = x.map(lambda x: self.projection(self.projection_norm(x)))
        x = x.map(partial(self.projection_dropout, **noise))
        x = x + self.positions(x)
        x = x.map(lambda x: self.dropout(x if self.norm_first else self.norm(x), **noise))
        x = self.encoder(x, **noise)
        return x.map(self.norm) if self.norm_first else x

    def _predict(self, waveforms: Ragged, **noise: Any) -> Ragged:
        hidden = self._encode(waveforms, **noise)
        if self.head == "base":
            return hidden
        return hidden.map(lambda x: self.classifier(self.head_dropout(widen(x), **noise)))

    @property
    def _prefix(self) -> str:
        return "wav2vec2."

    def _names(self) -> Mapping[str, str]:
        return _NAMES | {f"encoder.layers.{{}}.{x}": f"encoder.layers.{{}}.{y}" for x, y in _LAYER}

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        for old, new in ("weight_g", "magnitude"), ("weight_v", "direction"):
            if (name := f"{_POSITIONS}.{old}") in tensors:
                tensors[_NAMES[f"positions.{new}"]] = tensors.pop(name)
        if _NAMES["mask_embedding"] not in tensors:
            self.mask_embedding = None
        return tensors

    def _to_checkpoint(self, tensors: Tensors) -> Tensors:
        return self._prefixed(tensors, "lm_head.")


class _Convolution(nnx.Module):
    """A layer of the feature extractor. The first has a group norm, or each has a layer norm."""

    def __init__(
        self, config: Config, index: int, widths: Sequence[int], dtype: DTypeLike, rngs: nnx.Rngs
    ) -> None:
        width = widths[index + 1]
        self.conv = nn.Conv(
            widths[index],
            width,
            config.get("conv_kernel", [10, 3, 3, 3, 3, 2, 2])[index],
            strides=config.get("conv_stride", [5, 2, 2, 2, 2, 2, 2])[index],
            padding="VALID",
            use_bias=config.get("conv_bias", False),
            dtype=dtype,
            param_dtype=dtype,
            rngs=rngs,
        )
        self.per_frame = config.require("feat_extract_norm", "group", "layer") == "layer"
        self.activation = config.activation("feat_extract_activation", "gelu")
        norm: nnx.Module | None = None
        if self.per_frame:
            norm = layer_norm(width, 1e-5, dtype, rngs)
        elif index == 0:
            norm = nn.GroupNorm(width, width, epsilon=1e-5, param_dtype=dtype, rngs=rngs)
        self.norm: Any = nnx.data(norm)

    def __call__(self, x: Ragged) -> Ragged:
        x = self.conv(x)
        if self.norm is not None:
            x = x.map(self.norm) if self.per_frame else self.norm(x)
        return _activate(x, self.activation)


class _Positions(nnx.Module):
    """A wide convolution, which tells each frame where it is. Each tap has its own `magnitude`."""

    def __init__(self, config: Config, features: int, dtype: DTypeLike) -> None:
        taps = config.get("num_conv_pos_embeddings", 128)
        self.groups = config.get("num_conv_pos_embedding_groups", 16)
        self.activation = config.activation("feat_extract_activation", "gelu")
        self.magnitude = nnx.Param(jnp.ones((1, 1, taps), dtype))
        self.direction = nnx.Param(jnp.ones((features, features // self.groups, taps), dtype))
        self.bias = nnx.Param(jnp.zeros(features, dtype))

    def __call__(self, x: Ragged) -> Ragged:
        direction, dtype = widen(self.direction[...]), self.direction.dtype
        norms = jnp.sqrt(jnp.square(direction).sum((0, 1), keepdims=True))
        kernel = (direction * (widen(self.magnitude[...]) / norms)).T
        padding = len(kernel) // 2, (len(kernel) - 1) // 2
        params = ConvParams(kernel, self.bias[...], 1, padding, feature_group_count=self.groups)
        return _activate(apply_conv(params, x, dtype=dtype), self.activation)


def _activate(x: Ragged, activation: str) -> Ragged:
    """On the whole buffer, this joins the loop that makes `x`. Spare rows stay zero."""
    # The gradient then keeps only the input, and not each term of the activation's slope.
    return x.with_flat_values(jax.checkpoint(ACTIVATIONS[activation])(x.values))


def _check(waveforms: Ragged) -> None:
    if not isinstance(waveforms, Ragged) or waveforms.depth != 1:
        raise TypeError("`waveforms` must be a Ragged of one level. `Ragged.from_list` makes one.")
    if waveforms.values.ndim != 1 or not jnp.issubdtype(waveforms.dtype, jnp.floating):
        found = f"{waveforms.dtype} {waveforms.values.shape}"
        raise TypeError(f"`waveforms` must be float samples [rows] of one channel, got {found}.")


def _as_features(waveforms: Ragged) -> Ragged:
    return waveforms.with_flat_values(waveforms.values[:, None])


def _call(
    fn: Any, model: Wav2Vec2, waveforms: Ragged, deterministic: bool | None, rngs: nnx.Rngs | None
) -> Ragged:
    """Outside `jit`, a batch moves to one of four capacities an octave, so that few compile."""
    _check(waveforms)
    if is_staged(waveforms):
        return fn(model, waveforms, deterministic=deterministic, rngs=rngs)
    lengths = np.zeros(next_power_of_two(len(waveforms)), np.int32)
    lengths[: len(waveforms)] = waveforms.lengths
    total = int(lengths.sum())
    step = max(next_power_of_two(total) // 8, 1024)
    samples = np.asarray(waveforms.values)[:total]
    rounded = Ragged(samples, lengths, capacity=max(-(-total // step), 1) * step)
    frames = run(fn, model, rounded, static=(("deterministic", deterministic),), rngs=rngs)
    lengths = frames.lengths[: len(waveforms)]
    return Ragged(frames.values, lengths, capacity=frames.capacity)


_POSITIONS = "encoder.pos_conv_embed.conv"
_NAMES = {
    "convolutions.{}.conv": "feature_extractor.conv_layers.{}.conv",
    "convolutions.{}.norm": "feature_extractor.conv_layers.{}.layer_norm",
    "projection_norm": "feature_projection.layer_norm",
    "projection": "feature_projection.projection",
    "mask_embedding": "masked_spec_embed",
    "positions": _POSITIONS,
    "positions.magnitude": f"{_POSITIONS}.parametrizations.weight.original0",
    "positions.direction": f"{_POSITIONS}.parametrizations.weight.original1",
    "norm": "encoder.layer_norm",
    "classifier": "lm_head",
}
_LAYER = (
    ("attention.query", "attention.q_proj"),
    ("attention.key", "attention.k_proj"),
    ("attention.value", "attention.v_proj"),
    ("attention.output", "attention.out_proj"),
    ("attention_norm", "layer_norm"),
    ("mlp.up", "feed_forward.intermediate_dense"),
    ("mlp.down", "feed_forward.output_dense"),
    ("mlp_norm", "final_layer_norm"),
)
