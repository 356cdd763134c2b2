"""Published models, on ragged batches. This package uses only the library's public names."""

from jaxseq.models.base import PretrainedModel
from jaxseq.models.bert import Bert
from jaxseq.models.embedder import Embedder
from jaxseq.models.generation import LanguageModel
from jaxseq.models.gpt2 import GPT2
from jaxseq.models.llama import Llama
from jaxseq.models.loading import from_pretrained
from jaxseq.models.t5 import T5
from jaxseq.models.wav2vec2 import Wav2Vec2

__all__ = [
    "GPT2",
    "T5",
    "Bert",
    "Embedder",
    "LanguageModel",
    "Llama",
    "PretrainedModel",
    "Wav2Vec2",
    "from_pretrained",
]
