"""Attention's schedules: shared bins on a CPU, the accelerators' loops, and padding for cuDNN."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from hypothesis import given
from hypothesis import strategies as st

import jaxseq
from jaxseq import Ragged
from jaxseq.attention.backends.accelerator import AcceleratorAttention
from jaxseq.attention.backends.bins import Bins
from jaxseq.attention.backends.cudnn import CudnnAttention
from jaxseq.attention.kernel import ATTENTION
from jaxseq.attention.tiles import Heads, Pattern, Spans
from jaxseq.core.dropout import Noise
from tests.helpers import assert_close, normal, ragged, randomised, score

CPU, REFERENCE = ATTENTION.backends["narrow"], ATTENTION.backends["reference"]
SMALL_STEPS = AcceleratorAttention(group_size=2**13, longest_step=24)
CUDNN = CudnnAttention("cudnn" if jax.default_backend() == "gpu" else "xla")


def spans(lengths):
    lengths = np.int32(lengths)
    return Spans(np.cumsum(lengths, dtype=np.int32) - lengths, lengths)


def batch(queries, keys, rows, heads=4, dtype="float32", **pattern):
    """Random heads, with NaN in the spare rows."""
    shapes = (queries, heads), (keys, 2), (keys, 2)
    values = (ragged(i, n, h, 8, spare=rows - sum(n)).values for i, (n, h) in enumerate(shapes))
    pattern = Pattern(spans(queries), spans(keys), **pattern)
    return Heads(*(np.asarray(x).astype(jnp.dtype(dtype)) / 2 for x in values), pattern)


@functools.partial(jax.jit, static_argnums=0)
def with_gradients(backend, heads, d_outputs=None):
    y, pull = jax.vjp(lambda *rows: backend(Heads(*rows, heads.pattern)), *heads[:3])
    return y, *pull(jnp.cos(y) if d_outputs is None else d_outputs)


def pairs_of_lengths(sizes, count, rows):
    pairs = st.lists(st.tuples(*[st.sampled_from(sizes)] * 2), min_size=count, max_size=count)
    return pairs.map(lambda x: np.diff(np.cumsum(x, 0).clip(max=rows), axis=0, prepend=0).T)


def test_bins_hold_neighbours_that_fit_on_both_sides():
    pattern = Pattern(spans([3, 0, 5, 9, 1, 1, 1]), spans([2, 2, 2, 2, 7, 1, 1]))
    bins = Bins.of(pattern, (8, 8), True)
    assert bins.queries.lengths.tolist() == [0, 0, 8, 9, 0, 2, 1]
    assert bins.keys.lengths.tolist() == [0, 0, 6, 2, 0, 8, 1]


DROPOUT = Noise(np.uint32(7), 0.3)


@pytest.mark.parametrize("pattern", [{}, {"window": (9, 2), "noise": DROPOUT}], ids=["all", "some"])
@given(lengths=pairs_of_lengths([0, 1, 2, 5, 16, 23, 24, 48, 49, 70], 12, 240))
def test_shared_bins_agree_with_the_reference(pattern, lengths):
    heads = batch(*lengths, 240, **pattern)
    assert CPU.plan(heads).shares_bins
    assert_close(with_gradients(CPU, heads), with_gradients(REFERENCE, heads))


SHORT = [3, 5, 4, 0, 7, 2, 1, 6, 2, 2, 9, 1]
SECOND = (np.arange(240) >= 3) & (np.arange(240) < 8)


@pytest.mark.parametrize("bad", [np.nan, np.inf, 3e38])
@pytest.mark.parametrize("spoilt", range(4), ids=["query", "key", "value", "cotangent"])
def test_a_bad_number_stays_in_its_sequence_of_a_bin(spoilt, bad):
    heads = batch(SHORT, SHORT, 240)
    arrays = [*heads[:3], normal(3, 240, 4, 8)]
    clean = with_gradients(CPU, heads, arrays[3])
    arrays[spoilt] = np.where(SECOND[:, None, None], np.float32(bad), arrays[spoilt])
    results = with_gradients(CPU, Heads(*arrays[:3], heads.pattern), arrays[3])
    assert_close([x[~SECOND] for x in results], [x[~SECOND] for x in clean])
    assert bad == 3e38 or np.isnan(results[1][SECOND]).any()


def test_a_bad_tangent_stays_in_its_sequence_of_a_bin():
    heads = batch(SHORT, SHORT, 240)
    tangent = np.where(SECOND[:, None, None], np.nan, np.ones_like(heads.value))
    push = jax.jit(lambda *x: jax.jvp(lambda v: CPU(heads._replace(value=v)), x[:1], x[1:])[1])
    np.testing.assert_array_equal(np.isnan(push(heads.value, tangent)).any((1, 2)), SECOND)


@pytest.mark.parametrize(
    "pattern",
    [{"bounds": (70, 70), "noise": DROPOUT}, {"window": (None, 0)}, {"window": (20, 3)}],
    ids=["bounded", "unbounded", "window"],
)
@given(lengths=pairs_of_lengths([0, 1, 16, 17, 24, 25, 48, 70], 5, 150))
def test_an_accelerators_rounds_and_steps_agree_with_the_reference(pattern, lengths):
    heads = batch(*lengths, 150, **pattern)
    plan = SMALL_STEPS.plan(heads)
    assert plan.rounds > 1 and plan.steps != 1
    assert_close(with_gradients(SMALL_STEPS, heads), with_gradients(REFERENCE, heads))


def test_an_accelerator_takes_several_rounds_and_steps_at_its_own_sizes():
    heads = batch([2050, 3, 1500], [40, 2060, 0], 3553, heads=18, bounds=(2050, 2060))
    backend = ATTENTION.backends["wide"]
    assert min(backend.plan(heads).rounds, backend.plan(heads).steps) > 1
    assert_close(*(jax.jit(x.__call__)(heads) for x in (backend, CPU)))


class Passes(nnx.Module):
    """A user's own attention, which a layer hands a `Ragged`."""

    def __call__(self, x, is_causal):
        heads = x.with_flat_values(x.values[:, None])
        y = jaxseq.dot_product_attention(heads, heads, heads)
        return x.with_flat_values(y.values[:, 0])


@pytest.mark.parametrize("form", ["padded", "bounded", "unbounded"])
def test_a_gpu_waits_for_the_host_only_without_a_bound(form):
    decoder = jaxseq.nn.TransformerDecoder(4, 2, num_layers=2, rngs=nnx.Rngs(0))
    decoder.layers[1].attention = Passes()
    lstm, lengths = randomised(jaxseq.init_lstm, 4, 2, bidirectional=True), np.full(40, 3)
    x = Ragged(normal(0, 600, 4), lengths, capacity=600, max_length={"bounded": 300}.get(form))
    x, lengths = (x.to_padded(300), lengths) if form == "padded" else (x, None)

    def loss(decoder, x):
        y, _ = jaxseq.apply_recurrent(lstm, x, lengths)
        return score(decoder(y, x, lengths=lengths, memory_lengths=lengths))

    traced = jax.jit(jax.grad(loss, (0, 1), allow_int=True)).trace(decoder, x)
    program = traced.lower(lowering_platforms=("cuda",)).as_text("hlo")
    # A static loop's condition compares its counter with a constant.
    conditions = re.findall(r"while\(.*condition=([\w.]+)", program)
    bodies = (program.split(f"\n{name} {{")[1].split("\n}")[0] for name in conditions)
    assert any(" constant(" not in body for body in bodies) == (form == "unbounded")
    assert "opt-barrier" not in program


@pytest.mark.parametrize("window", [(None, None), (None, 0)], ids=["plain", "causal"])
def test_padding_for_cudnn_agrees_with_the_reference(window):
    lengths = [5, 0, 3, 8, 2], [4, 3, 0, 6, 8]
    heads = batch(*lengths, 24, dtype="bfloat16", bounds=(8, 8), window=window)
    heads.key[4:7] = np.nan  # No query sees the second sequence's keys.
    if window[1] == 0:
        heads.value[15:21] = np.nan  # Nor, causally, the last six of the last one's.
    assert CUDNN.refusal(heads) is None
    assert_close(with_gradients(CUDNN, heads), with_gradients(REFERENCE, heads), 2e-2)
    heads.value[9, 0] = np.nan
    spoilt = (np.isnan(with_gradients(x, heads)[0]).any(2) for x in (CUDNN, REFERENCE))
    np.testing.assert_array_equal(*spoilt)


def test_cudnn_lowers_with_its_gradient_at_an_odd_bound(monkeypatch):
    # JAX asks the device for its versions while it traces. These are an H100's answers.
    module = "jax._src.cudnn.fused_attention_stablehlo"
    monkeypatch.setattr(f"{module}.check_cudnn_version", lambda: 91000)
    monkeypatch.setattr(f"{module}.check_compute_capability", lambda version: True)
    heads = batch([5, 0, 3], [4, 3, 0], 9, dtype="bfloat16", bounds=(7, 5), window=(None, 0))
    lowered = with_gradients.trace(CudnnAttention(), heads).lower(lowering_platforms=("cuda",))
    assert "__cudnn$fmhaSoftmaxBackward" in lowered.as_text()


def test_an_encoder_runs_on_cudnn_when_it_is_named(monkeypatch):
    monkeypatch.setitem(ATTENTION.backends, "cudnn", CUDNN)
    params, x = randomised(jaxseq.init_encoder, 16, 2), ragged(0, [5, 0, 3], 16, spare=130)
    run = functools.partial(jaxseq.apply_encoder, params, x.with_max_length(6), dtype="bfloat16")
    assert_close(run(implementation="cudnn"), run(implementation="reference"), 3e-2)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"dtype": "float32"}, "needs bfloat16 or float16"),
        ({"dim": 12}, "multiple of 8"),
        ({"max_length": None}, "needs a `max_length`"),
        ({"window": 2}, "no `window`"),
        ({"score_mod": lambda score, head, query, key: score}, "no `mask`, `bias` or `score_mod`"),
        ({"dropout_rate": 0.1, "dropout_key": np.zeros(2, np.uint32)}, "no attention dropout"),
        *[({}, "needs an NVIDIA GPU")] * (jax.default_backend() != "gpu"),
    ],
)
def test_cudnn_says_why_it_cannot_take_a_call(change, message):
    def attend(dtype="bfloat16", dim=8, max_length=4, **options):
        x = Ragged(jnp.zeros((4, 1, dim), dtype), [3, 1], max_length=max_length)
        return jaxseq.dot_product_attention(x, x, x, implementation="cudnn", **options)

    with pytest.raises(ValueError, match=message):
        attend(**change)
