"""`Embedder`: texts to vectors, as sentence-transformers would give them."""

import collections
import copy
import itertools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from tqdm import tqdm

from jaxseq import Ragged, sequence_pool
from jaxseq.models.calls import next_power_of_two
from jaxseq.models.checkpoint import Companions
from jaxseq.models.loading import from_pretrained
from jaxseq.models.tokenizer import tokenize

_TEXTS_AT_ONCE = 1024
_CAPACITIES = 32, 128, 2048
"""Below 128 rows a buffer costs its size. Above, it costs its tokens, so one size serves."""

# Each kind of pooling, in the order in which several are joined: its flag in older configs, and
# its name in newer ones.
_POOLINGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "lasttoken",
}
_POOL_MODES: dict[str, Any] = {"cls": "first", "mean_sqrt_len_tokens": "sqrt", "lasttoken": "last"}


class Embedder:
    """Turns texts into vectors `[features]`, by a checkpoint's sentence-transformers files.

    Without those files, it takes the mean of the tokens' hidden states.

    Args:
        name_or_folder: A folder, or a name on the Hugging Face Hub.
        dtype: The dtype of the weights. The vectors are float32 in any case.
        revision: On the Hub, a branch, tag or commit.

    Attributes:
        model: What `from_pretrained` gave.
        features: The width of a vector.
    """

    def __init__(
        self,
        name_or_folder: str | os.PathLike[str],
        dtype: DTypeLike | None = None,
        revision: str | None = None,
    ) -> None:
        self.model = from_pretrained(name_or_folder, dtype, revision, head="base")
        companions = self.model._companions
        self._poolings, self._normalize = _read_modules(companions)
        self.features = self.model.embed.features * len(self._poolings)
        self._prompt = _read_prompt(companions)
        settings = companions.config("sentence_bert_config.json")
        self._lower_case = settings.get("do_lower_case", False)
        tokenizing = companions.config("tokenizer_config.json")
        positions = self.model.max_length or self.model.config.get("max_position_embeddings")
        limit = settings.get("max_seq_length", tokenizing.get("model_max_length"))
        self._max_length = int(min(x for x in (limit, positions, 2**30) if x is not None))
        self._tokenizer = copy.deepcopy(self.model.tokenizer)
        side = tokenizing.get("truncation_side", "right")
        self._tokenizer.enable_truncation(self._max_length, direction=side)

    @property
    def max_length(self) -> int:
        """How many tokens of a text count. The rest are cut off, as the checkpoint asks."""
        return self._max_length

    def encode(self, texts: Iterable[str]) -> np.ndarray:
        """Returns float32 `[texts, features]`, in order. One string gives one vector.

        `texts` may be a generator. A long job shows its progress if standard error is a terminal.
        """
        if isinstance(texts, str):
            return self.encode([texts])[0]
        vectors = bytearray()  # It grows in place, where joining arrays would hold them twice.
        total = len(texts) if isinstance(texts, Sized) else None
        with tqdm(total=total, unit=" texts", delay=1, leave=False, disable=None) as progress:
            for some in _map_in_pairs(self._embed, self._batches(iter(texts))):
                vectors += some.tobytes()
                progress.update(len(some))
        rows = len(vectors) // (4 * self.features)
        return np.frombuffer(vectors, np.float32).reshape(rows, self.features)

    def _embed(self, batch: tuple[Ragged, int]) -> np.ndarray:
        ids, count = batch
        hidden = self.model.encode(ids, deterministic=True)
        return np.asarray(_vectors(hidden, self._poolings, self._normalize))[:count]

    def _batches(self, texts: Iterator[str]) -> Iterator[tuple[Ragged, int]]:
        """Yields batches of few shapes, and how many texts each holds."""
        smallest = 0
        while some := list(itertools.islice(texts, _TEXTS_AT_ONCE)):
            ids = tokenize(self._tokenizer, list(map(self._prepare, some)))
            capacity, slots = _shape_for(np.asarray(ids.lengths), smallest)
            smallest = min(capacity, _CAPACITIES[-1])  # A job's last few texts need no new shape.
            yield from _cut(ids, capacity, slots)

    def _prepare(self, text: str) -> str:
        if not isinstance(text, str):
            raise TypeError(f"Embedder.encode: each text must be a string, got {text!r:.80}.")
        text = self._prompt + text
        return text.lower() if self._lower_case else text


def _map_in_pairs[T](fn: Callable[[T], np.ndarray], batches: Iterator[T]) -> Iterator[np.ndarray]:
    """Like `map`, two at a time: attention and norms leave cores idle that another batch can use.

    JAX runs one thread's programs in turn, so that takes two threads. The first batch runs alone,
    so that they do not both compile it.
    """
    yield from map(fn, itertools.islice(batches, 1))
    device, precision = jax.default_device.value, jax.default_matmul_precision.value

    def with_callers_settings(batch: T) -> np.ndarray:
        with jax.default_device(device), jax.default_matmul_precision(precision):
            return fn(batch)

    with ThreadPoolExecutor(2) as threads:
        pending: collections.deque[Future[np.ndarray]] = collections.deque()
        for batch in batches:
            pending.append(threads.submit(with_callers_settings, batch))
            if len(pending) > 2:
                yield pending.popleft().result()
        yield from (x.result() for x in pending)


def _shape_for(lengths: np.ndarray, smallest: int) -> tuple[int, int]:
    """A capacity and a batch size. Attention sizes its tiles by their ratio."""
    wanted = max(int(lengths.sum()), 8 * len(lengths), smallest)
    capacity = next((size for size in _CAPACITIES if wanted <= size), _CAPACITIES[-1])
    capacity = max(capacity, next_power_of_two(int(lengths.max())))
    are_long = capacity >= _CAPACITIES[-1] and lengths.mean() >= 64
    return capacity, capacity // (64 if are_long else 8)


def _cut(ids: Ragged, capacity: int, slots: int) -> Iterator[tuple[Ragged, int]]:
    offsets, start = np.asarray(ids.offsets), 0
    while start < len(ids):
        fitting = int(np.searchsorted(offsets, offsets[start] + capacity, "right")) - 1
        end = min(fitting, start + slots)
        lengths = np.pad(ids.lengths[start:end], (0, slots - (end - start)))
        yield (
            Ragged(ids.values[offsets[start] : offsets[end]], lengths, capacity=capacity),
            end - start,
        )
        start = end


@partial(jax.jit, static_argnums=(1, 2))
def _vectors(hidden: Ragged, poolings: tuple[str, ...], normalize: bool) -> jax.Array:
    vectors = jnp.concatenate([_pool(hidden, kind) for kind in poolings], axis=1)
    if normalize:
        vectors /= jnp.maximum(jnp.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
    return vectors.astype(jnp.float32)


def _pool(hidden: Ragged, kind: str) -> jax.Array:
    if kind != "weightedmean":
        return sequence_pool(hidden, _POOL_MODES.get(kind, kind))
    weighted = hidden.map(lambda x, position: x * (position[:, None] + 1), hidden.positions)
    return sequence_pool(weighted, "mean") * 2 / (hidden.lengths[:, None] + 1)


def _read_modules(companions: Companions) -> tuple[tuple[str, ...], bool]:
    """The kinds of pooling, and whether vectors are then scaled to length 1."""
    if "modules.json" not in companions.files:
        return ("mean",), False
    modules = json.loads(companions.text("modules.json"))
    found = [(x["type"].rpartition(".")[2], x["path"]) for x in modules]
    usual = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    if found not in (usual, usual[:2]) or any(not x["type"].startswith(_OWN) for x in modules):
        raise ValueError(
            f"modules.json lists {', '.join(x['type'] for x in modules)}, but jaxseq implements "
            "only Transformer, Pooling and Normalize, in that order and in their usual folders."
        )
    if "1_Pooling/config.json" not in companions.files:
        raise FileNotFoundError("The checkpoint has no 1_Pooling/config.json.")
    config = companions.config("1_Pooling/config.json")
    flagged = [kind for flag, kind in _POOLINGS.items() if config.get(f"pooling_mode_{flag}")]
    poolings = tuple(np.ravel(config.get("pooling_mode", flagged or "mean")).tolist())
    if unknown := set(poolings) - set(_POOLINGS.values()):
        raise ValueError(f"jaxseq does not implement the `pooling_mode` {min(unknown)!r}.")
    return poolings, len(found) == 3


_OWN = "sentence_transformers."


def _read_prompt(companions: Companions) -> str:
    """What the checkpoint puts before every text."""
    settings = companions.config("config_sentence_transformers.json")
    settings.require("truncate_dim", None)
    prompt = settings.get("prompts", {}).get(settings.get("default_prompt_name")) or ""
    if prompt:
        companions.config("1_Pooling/config.json").require("include_prompt", True)
    return prompt
