"""Variable-length sequence models in JAX that pay for tokens, not padding."""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

from jaxseq import data, lod, parallel
from jaxseq.attention.cache import KVCache, init_attention_cache
from jaxseq.attention.dot_product import dot_product_attention, dot_product_attention_weights
from jaxseq.attention.masks import ScoreMod
from jaxseq.attention.multi_head import apply_attention, attention_weights, step_attention
from jaxseq.attention.positions import rotary_encoding, sinusoidal_encoding
from jaxseq.attention.projections import AttentionParams, init_attention
from jaxseq.convolution.conv import ConvParams, apply_conv, init_conv, sequence_conv
from jaxseq.convolution.pooling import sequence_avg_pool, sequence_max_pool
from jaxseq.convolution.streaming import ConvCache, init_conv_cache, step_conv
from jaxseq.core.checks import LengthError, checked
from jaxseq.decoding.beam import beam_search
from jaxseq.decoding.sampling import greedy_decode, sample_decode
from jaxseq.normalization.batch import BatchStats, apply_batch_norm
from jaxseq.normalization.group import apply_group_norm
from jaxseq.ragged.array import Ragged
from jaxseq.ragged.bridges import from_arrow, from_attention_mask, from_packed_rows
from jaxseq.ragged.packed import (
    PackedSequence,
    pack_padded_sequence,
    pack_sequence,
    pad_packed_sequence,
    pad_sequence,
    unpack_sequence,
)
from jaxseq.ragged.rearrange import (
    sequence_concat,
    sequence_erase,
    sequence_expand,
    sequence_filter,
    sequence_reshape,
    sequence_reverse,
    sequence_slice,
    sequence_truncate,
)
from jaxseq.ragged.reductions import (
    sequence_cumsum,
    sequence_pool,
    sequence_scatter,
    sequence_softmax,
)
from jaxseq.ragged.windows import sequence_enumerate, sequence_mask
from jaxseq.recurrent.cells import (
    GRUParams,
    LSTMParams,
    LSTMState,
    RNNParams,
    gru_cell,
    lstm_cell,
    rnn_cell,
)
from jaxseq.recurrent.init import init_gru_cell, init_lstm_cell, init_rnn_cell
from jaxseq.recurrent.layers import RecurrentParams, apply_recurrent, init_gru, init_lstm, init_rnn
from jaxseq.recurrent.linear import linear_scan
from jaxseq.recurrent.scan import scan_sequences
from jaxseq.structured.crf import CRFParams, crf_decode, crf_log_likelihood, init_crf
from jaxseq.structured.ctc import ctc_align, ctc_greedy_decode, ctc_loss
from jaxseq.structured.ctc_beam import ctc_beam_search
from jaxseq.transformer.init import (
    init_decoder,
    init_decoder_layer,
    init_encoder,
    init_encoder_layer,
    init_transformer,
)
from jaxseq.transformer.mlp import MLPParams
from jaxseq.transformer.params import LayerParams, StackParams, TransformerParams
from jaxseq.transformer.stacks import apply_decoder, apply_encoder, apply_transformer
from jaxseq.transformer.stepping import (
    TransformerCache,
    init_decoder_cache,
    init_encoder_cache,
    init_transformer_cache,
    step_transformer,
)

if TYPE_CHECKING:
    from jaxseq import interop, linen, models, nn, onnx, train  # noqa: F401

__all__ = [
    "AttentionParams",
    "BatchStats",
    "CRFParams",
    "ConvCache",
    "ConvParams",
    "GRUParams",
    "KVCache",
    "LSTMParams",
    "LSTMState",
    "LayerParams",
    "LengthError",
    "MLPParams",
    "PackedSequence",
    "RNNParams",
    "Ragged",
    "RecurrentParams",
    "ScoreMod",
    "StackParams",
    "TransformerCache",
    "TransformerParams",
    "apply_attention",
    "apply_batch_norm",
    "apply_conv",
    "apply_decoder",
    "apply_encoder",
    "apply_group_norm",
    "apply_recurrent",
    "apply_transformer",
    "attention_weights",
    "beam_search",
    "checked",
    "crf_decode",
    "crf_log_likelihood",
    "ctc_align",
    "ctc_beam_search",
    "ctc_greedy_decode",
    "ctc_loss",
    "data",
    "dot_product_attention",
    "dot_product_attention_weights",
    "from_arrow",
    "from_attention_mask",
    "from_packed_rows",
    "greedy_decode",
    "gru_cell",
    "init_attention",
    "init_attention_cache",
    "init_conv",
    "init_conv_cache",
    "init_crf",
    "init_decoder",
    "init_decoder_cache",
    "init_decoder_layer",
    "init_encoder",
    "init_encoder_cache",
    "init_encoder_layer",
    "init_gru",
    "init_gru_cell",
    "init_lstm",
    "init_lstm_cell",
    "init_rnn",
    "init_rnn_cell",
    "init_transformer",
    "init_transformer_cache",
    "linear_scan",
    "lod",
    "lstm_cell",
    "pack_padded_sequence",
    "pack_sequence",
    "pad_packed_sequence",
    "pad_sequence",
    "parallel",
    "rnn_cell",
    "rotary_encoding",
    "sample_decode",
    "scan_sequences",
    "sequence_avg_pool",
    "sequence_concat",
    "sequence_conv",
    "sequence_cumsum",
    "sequence_enumerate",
    "sequence_erase",
    "sequence_expand",
    "sequence_filter",
    "sequence_mask",
    "sequence_max_pool",
    "sequence_pool",
    "sequence_reshape",
    "sequence_reverse",
    "sequence_scatter",
    "sequence_slice",
    "sequence_softmax",
    "sequence_truncate",
    "sinusoidal_encoding",
    "step_attention",
    "step_conv",
    "step_transformer",
    "unpack_sequence",
]


def __getattr__(name: str) -> ModuleType:
    """Imports on first use the subpackages that need Flax or ONNX."""
    if name in ("interop", "linen", "models", "nn", "onnx", "train"):
        return importlib.import_module(f"jaxseq.{name}")
    raise AttributeError(f"module 'jaxseq' has no attribute {name!r}")
