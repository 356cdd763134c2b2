"""BERT, and DistilBERT, RoBERTa and XLM-RoBERTa, which differ from it in small ways."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from flax import nnx
from jax.typing import DTypeLike

from jaxseq import Ragged, nn, sequence_pool
from jaxseq.models.base import Head, PretrainedModel
from jaxseq.models.calls import call_rounded, check_ids, run, run_stack
from jaxseq.models.checkpoint import Tensors
from jaxseq.models.config import Config
from jaxseq.models.layers import (
    ACTIVATIONS,
    Table,
    dropout,
    has_own_output,
    layer_norm,
    set_dropout,
)


def _architectures(stem: str) -> dict[Head, str]:
    return {
        "base": f"{stem}Model",
        "masked_lm": f"{stem}ForMaskedLM",
        "sequence_classification": f"{stem}ForSequenceClassification",
        "token_classification": f"{stem}ForTokenClassification",
    }


class Bert(PretrainedModel):
    """BERT, DistilBERT, RoBERTa or XLM-RoBERTa, over a `Ragged` of token ids `[]`.

    Attributes:
        embed: The tokens' `nnx.Embed`.
        encoder: A `jaxseq.nn.TransformerEncoder`.
        classifier: The last `nnx.Linear` of a classification head.
    """

    architectures: ClassVar = {
        "bert": _architectures("Bert"),
        "distilbert": _architectures("DistilBert"),
        "roberta": _architectures("Roberta"),
        "xlm-roberta": _architectures("XLMRoberta"),
    }

    def __init__(self, config: Config, head: Head, dtype: DTypeLike, rngs: nnx.Rngs) -> None:
        super().__init__(config, head, dtype, rngs)
        self.kind = config["model_type"].removeprefix("xlm-")
        config.require("position_embedding_type", "absolute")
        for option in "is_decoder", "add_cross_attention", "is_causal":
            config.require(option, False)
        distilled = self.kind == "distilbert"
        if distilled:
            config = _in_berts_words(config)
        features, vocabulary = config.get("hidden_size", 768), config["vocab_size"]
        epsilon, rate = config.get("layer_norm_eps", 1e-12), config.get("hidden_dropout_prob", 0.1)
        attention_rate = config.get("attention_probs_dropout_prob", 0.1)
        activation = config.activation("activation" if distilled else "hidden_act", "gelu")
        table = partial(Table, features=features, dtype=dtype, rngs=rngs)
        linear = partial(nnx.Linear, features, param_dtype=dtype, rngs=rngs)

        # RoBERTa gives its padding token the position of that number, and counts on from there.
        padding = dict(config).get("pad_token_id", int(self.kind == "roberta"))
        self.skipped = padding if self.kind == "roberta" else None
        positions = config.get("max_position_embeddings", 512)
        self.max_length = positions - (0 if self.skipped is None else self.skipped + 1)
        self.embed = table(vocabulary, padding=padding)
        self.embed_positions = table(positions, padding=self.skipped)
        self.embed_types = nnx.data(None if distilled else table(config.get("type_vocab_size", 2)))
        self.embed_norm = layer_norm(features, epsilon, dtype, rngs)
        self.embed_dropout = dropout(rate, rngs)
        self.encoder = nn.TransformerEncoder(
            features,
            config.get("num_attention_heads", 12),
            num_layers=config.get("num_hidden_layers", 12),
            mlp_features=config.get("intermediate_size", 3072),
            activation=activation,
            epsilon=epsilon,
            dropout_rate=max(rate, attention_rate),
            dtype=self.activation_dtype,
            param_dtype=dtype,
            rngs=rngs,
        )
        set_dropout(self.encoder, attention=attention_rate, residual=rate)

        # A base model's pooler is never called. It is kept so that a saved checkpoint is whole.
        pools = head == "sequence_classification" or (head == "base" and not distilled)
        self.pooler = nnx.data(linear(features) if pools else None)
        if head == "masked_lm":
            self.lm_activation = "gelu" if self.kind == "roberta" else activation
            self.lm_dense = linear(features)
            self.lm_norm = layer_norm(features, epsilon, dtype, rngs)
            self.lm_head: Table | None = nnx.data(table(vocabulary))
            self.lm_bias = nnx.Param(jnp.zeros(vocabulary, dtype))
        elif head != "base":
            if distilled and head == "sequence_classification":
                rate = config.get("seq_classif_dropout", 0.2)
            self.head_dropout = dropout(config.get("classifier_dropout", rate), rngs)
            self.classifier = linear(len(self.labels))

    def __call__(
        self,
        ids: Ragged,
        token_types: Ragged | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Any:
        """Returns what the head gives: a `Ragged` like `ids`, or logits `[batch, labels]`.

        Args:
            ids: Token ids.
            token_types: For pairs of texts, 0 or 1 for each token. It defaults to 0.
            deterministic: Whether to leave dropout out, whatever mode the model is in.
            rngs: For dropout, in place of the model's own.
        """
        batches = self._check(ids, token_types)
        return call_rounded(self._predict, *batches, deterministic=deterministic, rngs=rngs)

    def encode(
        self,
        ids: Ragged,
        token_types: Ragged | None = None,
        *,
        deterministic: bool | None = None,
        rngs: nnx.Rngs | None = None,
    ) -> Ragged:
        """Returns each token's last hidden state `[features]`."""
        batches = self._check(ids, token_types)
        return call_rounded(self._encode, *batches, deterministic=deterministic, rngs=rngs)

    def _check(self, ids: Ragged, types: Ragged | None) -> tuple[Ragged, Ragged | None]:
        ids = check_ids("ids", ids, self.config["vocab_size"], self.max_length)
        if types is not None and self.embed_types is None:
            raise ValueError("DistilBERT takes no `token_types`.")
        count = self.config.get("type_vocab_size", 2)
        return ids, None if types is None else check_ids("token_types", types, count, like=ids)

    def _encode(self, ids: Ragged, types: Ragged | None, **noise: Any) -> Ragged:
        return run_stack(self.encoder, run(Bert._embed, self, ids, types, **noise), **noise)

    def _embed(self, ids: Ragged, types: Ragged | None, **noise: Any) -> Ragged:
        x = self.embed(ids.values) + self.embed_positions(self._positions(ids))
        if self.embed_types is not None:
            x += self.embed_types(jnp.zeros(1, jnp.int32) if types is None else types.values)
        return ids.with_flat_values(x).map(
            lambda x: self.embed_dropout(self.embed_norm(x), **noise)
        )

    def _positions(self, ids: Ragged) -> jax.Array:
        if self.skipped is None:
            return ids.positions
        counts = (ids.values != self.skipped).astype(jnp.int32)
        ends = jnp.cumsum(counts)
        earlier = (ends - counts)[jnp.arange(ids.capacity) - ids.positions]
        return (ends - earlier) * counts + self.skipped

    def _predict(self, ids: Ragged, types: Ragged | None, **noise: Any) -> Any:
        hidden = self._encode(ids, types, **noise)
        return hidden if self.head == "base" else run(Bert._apply_head, self, hidden, **noise)

    def _apply_head(self, hidden: Ragged, **noise: Any) -> Any:
        if self.head == "masked_lm":
            return hidden.map(self._token_logits)
        drop: Any = partial(self.head_dropout, **noise)
        if self.head == "token_classification":
            return hidden.map(lambda x: self.classifier(drop(x)))
        assert self.pooler is not None
        first = sequence_pool(hidden, "first")
        pooled = self.pooler(drop(first) if self.kind == "roberta" else first)
        pooled = jax.nn.relu(pooled) if self.kind == "distilbert" else jnp.tanh(pooled)
        return jnp.where(hidden.lengths[:, None] == 0, 0, self.classifier(drop(pooled)))

    def _token_logits(self, x: jax.Array) -> jax.Array:
        x = self.lm_norm(ACTIVATIONS[self.lm_activation](self.lm_dense(x)))
        return (self.lm_head or self.embed).attend(x) + self.lm_bias[...][None, :]

    @property
    def _prefix(self) -> str:
        return f"{self.kind}."

    def _names(self) -> Mapping[str, str]:
        stem, layer = _DISTILBERT_LAYER if self.kind == "distilbert" else _BERT_LAYER
        names = _EMBEDDINGS | _HEADS[self.kind]
        if self.head == "sequence_classification" and self.kind == "roberta":
            names |= {"pooler": "classifier.dense", "classifier": "classifier.out_proj"}
        return names | {f"encoder.layers.{{}}.{x}": f"{stem}.{{}}.{layer[x]}" for x in layer}

    def _from_checkpoint(self, tensors: Tensors) -> Tensors:
        tensors = {
            name.replace(".gamma", ".weight").replace(".beta", ".bias"): x
            for name, x in tensors.items()
        }
        names = self._names()
        if self.head == "base" and f"{names['pooler']}.weight" not in tensors:
            self.pooler = None
        if self.head == "masked_lm":
            output, embedding = (f"{names[x]}.weight" for x in ("lm_head", "embed"))
            if not has_own_output(tensors, output, embedding, self.config):
                self.lm_head = None
            if (bias := f"{names['lm_head']}.bias") in tensors:  # Some files have it twice.
                tensors[names["lm_bias"]] = tensors[bias]
        return tensors

    def _to_checkpoint(self, tensors: Tensors) -> Tensors:
        names = self._names()
        if self.head == "masked_lm" and self.lm_head is not None:
            tensors[f"{names['lm_head']}.bias"] = tensors[names["lm_bias"]]
        return self._prefixed(tensors, "cls.", "lm_head.", "vocab_", "classifier.", "pre_")

    def _new_head(self, tensors: Tensors, rngs: nnx.Rngs) -> Sequence[str]:
        lacks_pooler = self.pooler and f"{self._names()['pooler']}.weight" not in tensors
        drawn = ["classifier", "pooler"] if lacks_pooler else ["classifier"]
        normal = nnx.initializers.normal(self.config.get("initializer_range", 0.02))
        for name in drawn:
            shape = getattr(self, name).kernel.shape
            setattr(
                self,
                name,
                nnx.Linear(*shape, kernel_init=normal, param_dtype=self.dtype, rngs=rngs),
            )
        return drawn


def _in_berts_words(config: Config) -> Config:
    """DistilBERT's config has names of its own, and no say in the norms' epsilon."""
    return config.replace(
        {
            "hidden_size": config.get("dim", 768),
            "intermediate_size": config.get("hidden_dim", 3072),
            "num_attention_heads": config.get("n_heads", 12),
            "num_hidden_layers": config.get("n_layers", 6),
            "hidden_dropout_prob": config.get("dropout", 0.1),
            "attention_probs_dropout_prob": config.get("attention_dropout", 0.1),
            "layer_norm_eps": 1e-12,
        }
    )


_EMBEDDINGS = {
    "embed": "embeddings.word_embeddings",
    "embed_positions": "embeddings.position_embeddings",
    "embed_types": "embeddings.token_type_embeddings",
    "embed_norm": "embeddings.LayerNorm",
}
_BERT_LAYER = (
    "encoder.layer",
    {
        "attention.query": "attention.self.query",
        "attention.key": "attention.self.key",
        "attention.value": "attention.self.value",
        "attention.output": "attention.output.dense",
        "attention_norm": "attention.output.LayerNorm",
        "mlp.up": "intermediate.dense",
        "mlp.down": "output.dense",
        "mlp_norm": "output.LayerNorm",
    },
)
_DISTILBERT_LAYER = (
    "transformer.layer",
    {
        "attention.query": "attention.q_lin",
        "attention.key": "attention.k_lin",
        "attention.value": "attention.v_lin",
        "attention.output": "attention.out_lin",
        "attention_norm": "sa_layer_norm",
        "mlp.up": "ffn.lin1",
        "mlp.down": "ffn.lin2",
        "mlp_norm": "output_layer_norm",
    },
)
_HEADS = {
    "bert": {
        "pooler": "pooler.dense",
        "classifier": "classifier",
        "lm_dense": "cls.predictions.transform.dense",
        "lm_norm": "cls.predictions.transform.LayerNorm",
        "lm_head": "cls.predictions.decoder",
        "lm_bias": "cls.predictions.bias",
    },
    "distilbert": {
        "pooler": "pre_classifier",
        "classifier": "classifier",
        "lm_dense": "vocab_transform",
        "lm_norm": "vocab_layer_norm",
        "lm_head": "vocab_projector",
        "lm_bias": "vocab_projector.bias",
    },
    "roberta": {
        "pooler": "pooler.dense",
        "classifier": "classifier",
        "lm_dense": "lm_head.dense",
        "lm_norm": "lm_head.layer_norm",
        "lm_head": "lm_head.decoder",
        "lm_bias": "lm_head.bias",
    },
}
