"""Our attention on the cases that the onnx package generates for its `Attention` operator."""

import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from onnx.backend.test.case.node import collect_testcases

import jaxseq
from tests.helpers import assert_close


def parse(case):
    (node,), ((inputs, outputs),) = case.model.graph.node, case.data_sets
    values = dict(
        zip(
            [*filter(None, node.input), *filter(None, node.output)],
            [*inputs, *outputs],
            strict=True,
        )
    )
    return values | {x.name: onnx.helper.get_attribute_value(x) for x in node.attribute}


def is_supported(case):
    """jaxseq returns no scores from before the softmax."""
    return "qk_matmul_output" not in case or case.get("qk_matmul_output_mode") == 3


def by_token(x, heads=None):
    return x.swapaxes(1, 2) if x.ndim == 4 else x.reshape(*x.shape[:2], heads, x.shape[2] // heads)


@functools.partial(jax.jit, static_argnames=("is_causal", "window"))
def attend(query, key, value, cap, **options):
    if cap is not None:
        options["score_mod"] = lambda score, head, query, key: cap * jnp.tanh(score / cap)
    weights = jaxseq.dot_product_attention_weights(query, key, **options)
    return jaxseq.dot_product_attention(query, key, value, **options), weights


def check(case):
    query = by_token(case["Q"], case.get("q_num_heads"))
    key, value = (by_token(case[name], case.get("kv_num_heads")) for name in "KV")
    if "past_key" in case:
        key, value = (
            np.concatenate([by_token(case[f"past_{n}"]), x], 1)
            for n, x in (("key", key), ("value", value))
        )
    (batch, time), keys = query.shape[:2], key.shape[1]
    lengths = case.get("nonpad_kv_seqlen", np.full(batch, keys))
    # ONNX counts its queries from the end of a cache, so they go to that place among the keys.
    past = case["past_key"].shape[2] if "past_key" in case else 0
    offsets = lengths - time if "nonpad_kv_seqlen" in case else np.full(batch, past)
    offsets = offsets * bool(case.get("is_causal"))
    rows = np.clip(np.arange(time + keys)[None] - offsets[:, None], 0, time - 1)
    sides = (case.get(f"{side}_window_size", -1) for side in ("left", "right"))
    options = {
        "is_causal": bool(case.get("is_causal")),
        "window": tuple(None if x < 0 else x for x in sides),
    }
    if (mask := case.get("attn_mask")) is not None:
        mask = np.broadcast_to(mask, (batch, query.shape[2], time, mask.shape[-1]))
        mask = np.pad(
            np.take_along_axis(mask, rows[:, None, :, None], 2),
            [(0, 0)] * 3 + [(0, keys - mask.shape[3])],
        )
        options["mask" if mask.dtype == bool else "bias"] = mask
    placed = np.take_along_axis(query, rows[:, :, None, None], 1)
    options |= {"key_lengths": lengths, "scale": case.get("scale")}
    y, weights = attend(placed, key, value, case.get("softcap"), **options)
    places = (np.arange(time)[None] + offsets[:, None])[:, :, None, None]
    expected = {"Y": y} | (
        {"qk_matmul_output": weights.swapaxes(1, 2)} if "qk_matmul_output" in case else {}
    )
    for name, ours in expected.items():
        ours = np.take_along_axis(np.asarray(ours, np.float32), places, 1) * (places >= 0)
        assert_close(
            ours,
            by_token(case[name], case.get("q_num_heads")),
            1e-5 if query.dtype == "f" else 2e-2,
        )


@pytest.mark.exhaustive
def test_the_operators_own_cases():
    with warnings.catch_warnings(action="ignore"):
        cases = [parse(x) for x in collect_testcases("Attention") if "expanded" not in x.name]
    supported = list(filter(is_supported, cases))
    assert len(supported) >= 81
    assert any(case.get("softcap") for case in supported)
    for case in supported:
        check(case)
