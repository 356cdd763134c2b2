"""Published models, on ragged batches. This package uses only the library's public names."""

from jaxseq.models.base import PretrainedModel
from jaxseq.models.bert import Bert
from jaxseq.models.loading import from_pretrained

__all__ = ["Bert", "PretrainedModel", "from_pretrained"]
