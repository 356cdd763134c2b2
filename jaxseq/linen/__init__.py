"""Flax Linen modules: those of `jaxseq.nn` again, with the input width inferred."""

from jaxseq.linen.attention import MultiHeadAttention
from jaxseq.linen.conv import Conv
from jaxseq.linen.crf import CRF
from jaxseq.linen.mlp import MLP
from jaxseq.linen.norms import BatchNorm, GroupNorm
from jaxseq.linen.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from jaxseq.linen.transformer import (
    Transformer,
    TransformerDecoder,
    TransformerDecoderLayer,
    TransformerEncoder,
    TransformerEncoderLayer,
)

__all__ = [
    "CRF",
    "GRU",
    "LSTM",
    "MLP",
    "RNN",
    "BatchNorm",
    "Conv",
    "GRUCell",
    "GroupNorm",
    "LSTMCell",
    "MultiHeadAttention",
    "RNNCell",
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]
