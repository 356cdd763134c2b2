"""T5, and its gated successors such as FLAN-T5."""

import math
import operator
from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.typing import DTypeLike

from jaxseq import Ragged, ScoreMod, TransformerCache, nn
from jaxseq.models.base import Head
from jaxseq.models.calls import call_rounded, check_ids, run, run_stack
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config
from jaxseq.models.generation import LanguageModel
from jaxseq.models.layers import Table, dropout, has_own_output


class T5(LanguageModel):
    """T5, over `Ragged`s of token ids `[]`. Without a head, it is the encoder alone.

    Attributes:
        embed: The tokens' `nnx.Embed`, for both sides.
        encoder: A `jaxseq.nn.TransformerEncoder`.
        decoder: A `jaxseq.nn.TransformerDecoder`.
    """

    architectures: ClassVar = {
        "t5": {"base": "T5EncoderModel", "seq2seq_lm": "T5ForConditionalGeneration"}
    }

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, head, dtype, rngs)
        config.require("is_decoder", False)
        kind = config.get("feed_forward_proj", "relu")
        implied = "gelu_new" if kind == "gated-gelu" else kind.removeprefix("gated-")
        config = Config({"dense_act_fn": implied, **config})
        features, heads = config.get("d_model", 512), config.get("num_heads", 8)
        rate, layers = config.get("dropout_rate", 0.1), config.get("num_layers", 6)
        self.gated = config.get("is_gated_act", kind.startswith("gated-"))
        options: dict[str, Any] = {
            "head_features": config.get("d_kv", 64),
            "attention_scale": 1.0,
            "mlp_features": config.get("d_ff", 2048),
            "activation": config.activation("dense_act_fn", "relu"),
            "gated_mlp": self.gated,
            "norm": "rms",
            "norm_first": True,
            "final_norm": True,
            "epsilon": config.get("layer_norm_epsilon", 1e-6),
            "use_bias": False,
            "dropout_rate": rate,
            "dtype": self.activation_dtype,
            "param_dtype": dtype,
            "rngs": rngs,
        }
        table = partial(Table, config["vocab_size"], features, dtype, rngs)
        biases = partial(
            Table, config.get("relative_attention_num_buckets", 32), heads, dtype, rngs
        )
        self.embed = table()
        self.dropout = dropout(rate, rngs)
        self.encoder = nn.TransformerEncoder(features, heads, num_layers=layers, **options)
        self.encoder_biases = biases()
        if head != "base":
            layers = config.get("num_decoder_layers", layers)
            self.decoder = nn.TransformerDecoder(features, heads, num_layers=layers, **options)
            self.decoder_biases = biases()
            self.lm_head: Table | None = nnx.data(table())

    def __call__(
        self,
        source: Ragged,
        target: Ragged | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Ragged:
        """Returns the logits `[vocabulary]` of the successor of each token of `target`.

        `target` is the decoder's input, its start token included. The encoder alone takes none.
        """
        if (target is None) != (self.head == "base"):
            wanted = "no `target`" if self.head == "base" else "a `target`; `encode` takes none"
            raise TypeError(f"{self.config['architectures'][0]} takes {wanted}.")
        if target is None:
            return self.encode(source, deterministic=deterministic, rngs=rngs)
        source = check_ids("source", source, self.config["vocab_size"])
        target = check_ids("target", target, self.config["vocab_size"])
        if len(source) != len(target):
            raise ValueError(f"There are {len(source)} sources, but {len(target)} targets.")
        noise = {"deterministic": deterministic, "rngs": rngs}
        return call_rounded(self._predict, target, source, **noise)

    def encode(
        self, ids: Ragged, *, deterministic: bool | None = None, rngs: nnx.Rngs | None = None
    ) -> Ragged:
        """Returns each token's last hidden state `[features]` in the encoder."""
        ids = check_ids("ids", ids, self.config["vocab_size"])
        return call_rounded(self._encode, ids, deterministic=deterministic, rngs=rngs)

    def _encode(self, ids: Ragged, **noise: Any) -> Ragged:
        return self._side(ids, causal=False, **noise)

    def _predict(self, target: Ragged, source: Ragged, **noise: Any) -> Ragged:
        hidden = self._side(target, self._encode(source, **noise), causal=True, **noise)
        return run(_all_logits, self, hidden)

    def _side(self, ids: Ragged, *memory: Ragged, causal: bool, **noise: Any) -> Ragged:
        """The decoder if `causal`, and otherwise the encoder."""
        x, bias = run(T5._inputs, self, ids, static=(("causal", causal),), **noise)
        x = run_stack(self.decoder if causal else self.encoder, x, *memory, score_mod=bias, **noise)
        return x.with_flat_values(run(operator.call, self.dropout, x.values, **noise))

    def _inputs(self, ids: Ragged, causal: bool, **noise: Any) -> tuple[Ragged, ScoreMod]:
        x = self.dropout(self.embed(ids.values), **noise)
        return ids.with_flat_values(x), self._relative_bias(causal=causal)

    def _logits(self, x: jax.Array) -> jax.Array:
        # The first T5 scales here. Older configs say so only by tying the embeddings.
        if self.config.get("scale_decoder_outputs", self.config.get("tie_word_embeddings", True)):
            x = x * x.shape[1] ** -0.5
        return (self.lm_head or self.embed).attend(x)

    def _relative_bias(self, *, causal: bool) -> ScoreMod:
        """Adds a learnt number for each head and distance. Beyond `reach`, all are the same."""
        table = self.decoder_biases if causal else self.encoder_biases
        reach = self.config.get("relative_attention_max_distance", 128)
        buckets = distance_buckets(table.num_embeddings, reach, causal=causal)
        return jax.tree_util.Partial(_add_bias, table(jnp.asarray(buckets)))

    def _cached(self, prompt_length: int) -> int:
        return 0

    def _begin(self, prompts: Ragged, room: int) -> tuple[TransformerCache, jax.Array]:
        start = self._generation_setting("decoder_start_token_id") or 0
        cache = run(_hold_memory, self.decoder, self._encode(prompts, deterministic=True))
        return cache, jnp.full(len(prompts), start)

    def _step(
        self, cache: TransformerCache, tokens: jax.Array
    ) -> tuple[TransformerCache, jax.Array]:
        x = self.embed(tokens)[:, None]
        cache, y = self.decoder.step(cache, x, score_mod=self._relative_bias(causal=True))
        return cache, self._logits(y[:, 0])

    def _names(self) -> Mapping[str, str]:
        names = {"embed": "shared", "lm_head": "lm_head"}
        mlp = {"gate": "wi_0", "up": "wi_1" if self.gated else "wi", "down": "wo"}
        own = "attention", "SelfAttention", _PROJECTIONS
        cross = "cross_attention", "EncDecAttention", _PROJECTIONS
        for side, attentions in [("encoder", [own]), ("decoder", [own, cross])]:
            names[f"{side}.norm"] = f"{side}.final_layer_norm"
            names[f"{side}_biases"] = f"{side}.block.0.layer.0.{own[1]}.relative_attention_bias"
            for number, (part, name, inner) in enumerate([*attentions, ("mlp", _MLP, mlp)]):
                ours, theirs = f"{side}.layers.{{}}.{part}", f"{side}.block.{{}}.layer.{number}"
                names[f"{ours}_norm"] = f"{theirs}.layer_norm"
                names |= {f"{ours}.{x}": f"{theirs}.{name}.{inner[x]}" for x in inner}
        return names

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        for copy in "encoder.embed_tokens.weight", "decoder.embed_tokens.weight":
            if has_own_output(tensors, copy, "shared.weight", Config({})):
                raise ValueError(f"jaxseq does not implement a {copy} apart from shared.weight.")
        tables = "lm_head.weight", "shared.weight"
        if self.head != "base" and not has_own_output(tensors, *tables, self.config):
            self.lm_head = None
        return tensors


def _add_bias(
    biases: jax.Array, score: jax.Array, head: jax.Array, query: jax.Array, key: jax.Array
) -> jax.Array:
    reach = biases.shape[0] // 2
    return score + biases[jnp.clip(key - query, -reach, reach) + reach, head]


def _all_logits(model: T5, hidden: Ragged) -> Ragged:
    return hidden.map(model._logits)


def _hold_memory(decoder: nn.TransformerDecoder, memory: Ragged) -> TransformerCache:
    return decoder.init_cache(memory, 0)


_PROJECTIONS = {"query": "q", "key": "k", "value": "v", "output": "o"}
_MLP = "DenseReluDense"


def distance_buckets(count: int, reach: int, *, causal: bool) -> np.ndarray:
    """The bucket of each key from `reach` positions before the query to as many after it.

    Near keys have one each, and farther ones share buckets that grow geometrically.
    """
    offsets = np.arange(-reach, reach + 1)
    count = count if causal else count // 2
    distances = np.maximum(-offsets, 0) if causal else np.abs(offsets)
    near = count // 2
    # Some distances lie on a border between buckets, so this rounds as PyTorch does, in float32.
    ratios = np.maximum(distances, near).astype(np.float32) / np.float32(near)
    share = np.log(ratios, dtype=np.float64).astype(np.float32) / np.float32(math.log(reach / near))
    far = np.minimum(near + (share * np.float32(count - near)).astype(int), count - 1)
    return np.where(distances < near, distances, far) + (0 if causal else count * (offsets > 0))
