"""Exported models against JAX, in ONNX Runtime, at sizes other than the example's."""

import subprocess
import sys
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import pytest
from flax import nnx
from jax import lax

import jaxseq
from jaxseq import Ragged
from tests.contract.cases import CASES, INTEGER_CASES, VARIANTS, WIDTH, Given
from tests.contract.harness import inputs
from tests.helpers import assert_close, normal, randomised, run_onnx


def check(fn, example, *others, tolerance=2e-5, oracle=None):
    """Exports at `example`, compares at `others`, and returns the model's kinds of node."""
    proto = jaxseq.onnx.export(fn, *example)
    onnx.checker.check_model(proto, full_check=True)
    run, jitted = run_onnx(proto), jax.jit(oracle or fn)
    for args in others:
        actual, expected = run(args), jax.tree.leaves(jitted(*args))
        assert [x.dtype for x in actual] == [x.dtype for x in expected]
        assert_close(actual, expected, tolerance)
    return [node.op_type for node in proto.graph.node]


def _nested(x):
    def rows(total, row):
        def halve(value):
            return lax.fori_loop(0, x.shape[1], lambda i, v: 0.8 * v + 0.01 * row[i], value)

        return lax.while_loop(lambda value: jnp.abs(value) > 1, halve, total + 9 * row.sum()), total

    return lax.scan(rows, 0.0, x)


LOOPS = {
    "while on a counter": lambda x: lax.while_loop(
        lambda c: c[0] < 4, lambda c: (c[0] + 1, c[1] * 2), (0, x)
    ),
    "while on a tensor": lambda x: lax.while_loop(
        lambda c: c[0].any(), lambda c: (jnp.abs(c[1]) > 0.2, c[1] / 2), (jnp.abs(x) > 0.1, x)
    ),
    "counted": lambda x: lax.fori_loop(0, 3, lambda i, y: y + i, x),
    "counted by a dimension": lambda x: lax.fori_loop(
        0, x.shape[1], lambda i, y: y + x[:, i], x.sum(1)
    ),
    "counted by data": lambda x: lax.fori_loop(0, (x > 0).sum(), lambda i, y: y + i, x),
    "for, while and for": _nested,
    "zero trips": lambda x: lax.while_loop(lambda y: y.sum() > 1e9, jnp.sin, x),
    "scan": lambda x: lax.scan(lambda c, row: (c + row, c * row), x.sum(0), x),
    "reverse scan": lambda x: lax.scan(lambda c, row: (c / 2 + row, c), x.sum(0), x, reverse=True),
    "mapped while": jax.vmap(
        lambda row: lax.while_loop(lambda y: y.sum() > 0.1, lambda y: y / 2, row)
    ),
}


@pytest.mark.parametrize("name", LOOPS)
def test_loops(name):
    shapes = [(5, 4), (1, 1), (0, 3)]
    assert "Loop" in check(LOOPS[name], [normal(0, 2, 3)], *([normal(1, *s)] for s in shapes))


PRIMITIVES = {
    "index along an axis": lambda x, i: (x[:, i[0]], jnp.take(x, i, axis=1, mode="clip"), x[i[1]]),
    "take along an axis": lambda x, i: jnp.take_along_axis(x, jnp.argsort(-x, axis=1), axis=1),
    "fill": lambda x, i: x.at[i].get(mode="fill", fill_value=7),
    "windows": lambda x, i: jax.vmap(lambda j: lax.dynamic_slice(x, (j, j), (1, 1)))(i),
    "update": lambda x, i: lax.dynamic_update_slice(x, -x[:1], (i[0], i[1])),
    "scatters": lambda x, i: (
        x.at[i].add(1.0),
        x.at[:, i].max(0.5),
        x.at[i, i].set(3.0),
        x.at[i].min(0.0),
    ),
    "branches": lambda x, i: (
        lax.switch(i[0], [jnp.sin, jnp.cos, jnp.exp], x),
        lax.cond(i[1] > 0, jnp.abs, jnp.negative, x),
    ),
    "integers": lambda x, i: (
        i // 2,
        i % 3,
        lax.div(i, i[::-1]),
        lax.rem(i, i[::-1]),
        i & 5,
        ~i,
        i**2,
        jnp.cumsum(i),
    ),
    "booleans": lambda x, i: (
        (x > 0).any(0),
        (x > 0).all(1),
        jnp.where(x > 1, x > 2, x < 0),
        (x > 0) ^ (x != 1),
    ),
    "functions": lambda x, i: (
        jax.nn.gelu(x, approximate=False),
        jax.nn.softplus(x),
        jnp.expm1(x),
        jnp.round(x),
        x % 0.3,
        lax.rsqrt(x * x + 1),
        jnp.exp2(x),
        jnp.isfinite(x),
        lax.round(x),
        jax.nn.sigmoid(x),
    ),
    "shapes": lambda x, i: (
        jnp.pad(x, 1),
        jnp.tile(x, (2, 1)),
        x.T[::-1],
        jnp.stack([x, x], 1),
        x.ravel()[::2],
        x,
        x,
    ),
    "products": lambda x, i: (
        x @ x.T,
        jnp.einsum("ij,ik->ikj", x, x),
        x.argmax(1),
        lax.top_k(x, 1),
        x.prod(0),
    ),
}


@pytest.mark.parametrize("name", PRIMITIVES)
def test_primitives_with_indices_out_of_range(name):
    others = [(normal(1, 5, 6), np.array(i, np.int32)) for i in ([1, 0, 1, 4], [9, -1, -20, 0, 2])]
    check(PRIMITIVES[name], (normal(0, 3, 4), np.array([0, 1], np.int32)), *others)


BATCHES = [
    ([4, 0, 9, 1], [0, 3, 5, 9], 9),
    ([2], [3], 3),
    ([0, 0], [0, 0], 2),
    ([], [], 2),
    ([0], [0], 0),
]


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(x, id=x.name, marks=[pytest.mark.exhaustive] * (x.name in VARIANTS))
        for x in CASES + INTEGER_CASES
    ],
)
def test_every_layer_and_operation(case):
    params = case.init()
    # JAX takes a symbolic size for at least 1, so a tiny strided result may lack a spare row.
    least = 8 * (case.name == "strided")

    def as_padded(given):
        return [Given(*pair) for pair in zip(*given, strict=True)]

    def as_ragged(given):
        rows = [
            [x[:n] for x, n in zip(*pair, strict=True)] or [np.zeros((0, WIDTH), "f")]
            for pair in zip(*given, strict=True)
        ]
        return [
            Given(Ragged(np.concatenate(x), n, capacity=max(int(n.sum()) + len(n) % 3, least)))
            for x, n in zip(rows, given.lengths, strict=True)
        ]

    pads = case.is_layer and not case.name.startswith("ctc_")  # Those open forms as `ctc` does.
    for form in (as_padded, as_ragged) if pads else (as_ragged,):
        # Each new size compiles the oracle again, so the two forms share the sizes between them.
        chosen = BATCHES[::2] if form is as_padded else BATCHES[:2] + BATCHES[3:4]
        batches = (form(inputs(*batch)) for batch in chosen)
        example = form(inputs([7, 0, 3, 1, 5], [2, 4, 0, 7, 6]))
        fn = partial(case.apply, params)
        oracle = partial(fn, implementation="reference") if case.has_backends else fn
        check(fn, example, *batches, tolerance=1e-4, oracle=oracle)


@pytest.mark.parametrize("kind", ["RNN", "LSTM", "GRU"])
@pytest.mark.parametrize("use_bias", [True, pytest.param(False, marks=pytest.mark.exhaustive)])
def test_built_in_cells_become_native_nodes(kind, use_bias):
    init = getattr(jaxseq, f"init_{kind.lower()}")
    params = randomised(init, WIDTH, 3, num_layers=2, bidirectional=True, use_bias=use_bias)

    def run(x, lengths, state):
        return jaxseq.apply_recurrent(params, x, lengths, initial_state=state)

    def args(*batch):
        (x, _), (lengths, _) = inputs(*batch)
        return x, lengths, jax.tree.map(lambda h: normal(3, *h.shape), params.zero_state(len(x)))

    kinds = check(run, args(), *(args(*batch) for batch in BATCHES))
    assert (kinds.count(kind), kinds.count("Loop")) == (2, 0)


def test_float64_becomes_a_loop():
    with jax.enable_x64():
        params = randomised(jaxseq.init_gru, 4, 3, param_dtype=jnp.float64)
        example = (normal(0, 2, 3, 4, dtype="d"), np.array([3, 1]))
        other = (normal(1, 3, 5, 4, dtype="d"), np.array([0, 5, 2]))
        assert "Loop" in check(
            partial(jaxseq.apply_recurrent, params), example, other, tolerance=1e-12
        )


def test_an_empty_batch_does_not_abort_the_process(tmp_path):
    lstm = jaxseq.nn.LSTM(4, 3, rngs=nnx.Rngs(0))
    onnx.save(jaxseq.onnx.export(lstm, normal(0, 2, 5, 4)), path := tmp_path / "lstm.onnx")
    script = (
        "import sys, numpy, onnxruntime\n"
        "x = numpy.ones((0, 3, 4), 'f')\n"
        "y = onnxruntime.InferenceSession(sys.argv[1]).run(None, {'x': x})\n"
        "print([x.shape for x in y])"
    )
    result = subprocess.run([sys.executable, "-c", script, path], capture_output=True, text=True)
    assert result.stdout.strip() == "[(0, 3, 3), (1, 0, 3), (1, 0, 3)]"


@pytest.mark.parametrize(
    "search",
    [
        pytest.param(jaxseq.greedy_decode, marks=pytest.mark.exhaustive),
        partial(jaxseq.beam_search, beam_size=2),
    ],
)
def test_decoding_with_a_cache(search):
    params = randomised(jaxseq.init_decoder, 4, 2, num_layers=2)
    table = jnp.asarray(normal(0, 5, 4))

    def step(cache, tokens):
        cache, y = jaxseq.step_transformer(params, cache, table[tokens][:, None])
        return cache, y[:, 0] @ table.T

    def decode(memory, lengths):
        cache = jaxseq.init_decoder_cache(params, memory, 6, memory_lengths=lengths)
        return search(step, cache, jnp.ones_like(lengths), max_length=6, eos_id=0)

    example, *others = ((x.xs[0], x.lengths[0]) for x in (inputs(*b) for b in [(), *BATCHES[:4]]))
    assert "Loop" in check(decode, example, *others, tolerance=1e-4)


def test_given_shapes_are_kept_and_named():
    shape = jax.export.symbolic_shape("batch, time, 4")
    x, lengths = jax.ShapeDtypeStruct(shape, "float32"), jax.ShapeDtypeStruct(shape[:1], "int32")
    graph = jaxseq.onnx.export(jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0)), x, lengths).graph
    found = {
        x.name: [d.dim_param or d.dim_value for d in x.type.tensor_type.shape.dim]
        for x in (*graph.input, *graph.output)
    }
    assert found == {
        "x": ["batch", "time", 4],
        "lengths": ["batch"],
        "output.0": ["batch", "time", 3],
        "output.1": [1, "batch", 3],
    }


def test_an_example_whose_sizes_coincide_freezes_neither():
    example = (normal(0, 4, 4, 4), np.full(4, 2, "i"))
    other = (normal(1, 2, 7, 4), np.array([7, 3], "i"))
    gru = jaxseq.nn.GRU(4, 3, rngs=nnx.Rngs(0))
    assert "GRU" in check(lambda x, n: gru(x, n), example, other)


def test_constants_are_folded():
    weights = normal(0, 3, 3)
    kinds = check(
        lambda x: x @ jnp.tanh(jnp.asarray(weights).T * 2), [normal(1, 2, 3)], [normal(2, 5, 3)]
    )
    assert kinds == ["MatMul", "Identity"]


def test_an_unsupported_primitive_is_named_with_its_line():
    with pytest.raises(jaxseq.onnx.ExportError, match=r"`lgamma` at .*test_onnx.py:\d+"):
        jaxseq.onnx.export(lambda x: lax.lgamma(x) + 1, normal(0, 3))
