"""Multi-head attention."""

from collections.abc import Sequence
from dataclasses import field
from functools import partial

from flax import linen

from jaxseq.attention.methods import AttentionMethods
from jaxseq.attention.projections import AttentionParams, attention_layout
from jaxseq.core.backends import Implementation
from jaxseq.core.options import options_for
from jaxseq.linen.parts import Call, Composite


class Attending(Composite):
    """A module with attention. See `init_attention` for the options."""

    num_heads: int
    num_key_heads: int | None = None
    head_features: int | None = None
    rotary_base: float | None = None
    rotary_frequencies: Sequence[float] | None = field(default=None, kw_only=True)
    attention_scale: float | None = field(default=None, kw_only=True)
    batch_first: bool = field(default=True, kw_only=True)
    implementation: Implementation = field(default="auto", kw_only=True)


class MultiHeadAttention(Attending, AttentionMethods, kw_only=True):
    """Self- or cross-attention, from queries `[features]` to outputs of that width.

    Attributes:
        query: A token-wise module to use in place of the `Dense` layer of that name. So are `key`,
            `value` and `output`.
    """

    query: linen.Module | None = None
    key: linen.Module | None = None
    value: linen.Module | None = None
    output: linen.Module | None = None

    # Linen sees only the methods that a module itself defines.
    __call__ = AttentionMethods.__call__

    @linen.compact
    def _parts(self, call: Call) -> AttentionParams:
        keys, values = [*call.other_widths, None, None][:2]
        if len(call.other_widths) < 2:  # A method that takes no values, or no keys.
            keys, values = keys or self._input_width("key"), self._input_width("value")
        options = options_for(attention_layout, vars(self))
        layout = attention_layout(
            type(self).__name__,
            call.features,
            self.num_heads,
            key_features=keys,
            value_features=values,
            **options,
        )
        return layout.assemble(partial(self._projection, call), self._dropout(call))

    @linen.nowrap
    def _input_width(self, name: str) -> int | None:
        kernel = linen.meta.unbox(self.get_variable("params", name, {})).get("kernel")
        return None if kernel is None else kernel.shape[0]
