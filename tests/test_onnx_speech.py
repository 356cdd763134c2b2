"""Convolutions, pools, norms and scans export, with sizes that are known only when they run."""

import jax
import jax.numpy as jnp
import pytest

import jaxseq
from jaxseq import Ragged
from tests.helpers import fill_padding, normal, ragged, randomised
from tests.test_onnx import check

STRIDED = randomised(jaxseq.init_conv, 4, 4, 3, strides=2, feature_group_count=2)
CAUSAL = randomised(jaxseq.init_conv, 4, 4, 3, padding="CAUSAL", feature_group_count=4)
STATS = jaxseq.BatchStats(normal(0, 4), normal(1, 4) ** 2)


def _step(x):
    history = jnp.ones((x.lengths.shape[0], 2, 4))
    return jaxseq.step_conv(CAUSAL, jaxseq.ConvCache(history, x.lengths * 0), x)


# Strided results are padded, since an export may give a batch without rows no spare row.
FUNCTIONS = {
    "conv": lambda x: jaxseq.apply_conv(CAUSAL, jaxseq.apply_conv(STRIDED, x)).to_padded(70),
    "step": _step,
    "pools": lambda x: (
        jaxseq.sequence_max_pool(x, 3, strides=2, padding="SAME").to_padded(70),
        jaxseq.sequence_avg_pool(x, 2).to_padded(140),
    ),
    "norms": lambda x: (
        jaxseq.apply_group_norm(x, num_groups=2),
        jaxseq.apply_batch_norm(STATS, x, use_running_average=True)[1],
        jaxseq.apply_batch_norm(STATS, x, use_running_average=False),
    ),
    "scans": lambda x: (jaxseq.linear_scan(0.3 * x, x), jaxseq.sequence_cumsum(x)),
    "selections": lambda x: (
        jaxseq.sequence_filter(x, x @ normal(0, 4) > 0),
        jaxseq.sequence_truncate(x, 2),
        jaxseq.sequence_erase((x @ normal(0, 4)).astype("int32"), [1, -2, 0]),
    ),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_a_ragged_of_any_size(name):
    rows, batch = jax.export.symbolic_shape("rows, batch")
    leaves = jax.ShapeDtypeStruct((rows, 4), "float32"), jax.ShapeDtypeStruct((batch,), "int32")
    example = jax.tree.structure(Ragged([0], [1])).unflatten(leaves)
    batches = ragged(0, [5, 0, 1, 140], 4, spare=3), ragged(0, [], 4)
    kinds = check(FUNCTIONS[name], [example], *([x] for x in batches))
    assert ("Conv" in kinds) == (name in ("conv", "step"))


def test_a_padded_batch():
    def fn(x, lengths):
        y = jaxseq.apply_group_norm(jaxseq.apply_conv(CAUSAL, x, lengths), lengths, num_groups=2)
        return jaxseq.linear_scan(0.5, y, lengths=lengths)

    def batch(*lengths):
        return fill_padding(normal(0, len(lengths), 4 + len(lengths), 4), lengths), jnp.array(
            lengths
        )

    check(fn, batch(3, 1), batch(7, 0, 2))
