"""Flax NNX modules. They hold weights, random streams and a mode, and call the pure functions."""

from jaxseq.nn.attention import MultiHeadAttention
from jaxseq.nn.conv import Conv
from jaxseq.nn.crf import CRF
from jaxseq.nn.mlp import MLP
from jaxseq.nn.norms import BatchNorm, GroupNorm
from jaxseq.nn.recurrent import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from jaxseq.nn.transformer import (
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
