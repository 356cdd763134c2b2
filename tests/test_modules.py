"""The NNX and Linen modules against the pure functions, and inside Flax's own machinery."""

import re

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx

import jaxseq
from tests.helpers import assert_close, assert_zero, normal, ragged, score

X, MEMORY = ragged(0, [3, 0, 2], 4, spare=1), ragged(1, [1, 4, 2], 4)
DEEP = {"num_layers": 2}

# Each module's size, options, pure function and inputs.
MODULES = {
    "RNN": (3, DEEP | {"activation": "relu"}, jaxseq.apply_recurrent, [X]),
    "LSTM": (3, DEEP | {"projection_features": 2}, jaxseq.apply_recurrent, [X]),
    "GRU": (3, DEEP | {"bidirectional": True}, jaxseq.apply_recurrent, [X]),
    "MultiHeadAttention": (2, {"num_key_heads": 1}, jaxseq.apply_attention, [X, MEMORY]),
    "TransformerEncoderLayer": (2, {"use_bias": False}, jaxseq.apply_encoder, [X]),
    "TransformerEncoder": (2, {"final_norm": True}, jaxseq.apply_encoder, [X]),
    "TransformerDecoderLayer": (2, {}, jaxseq.apply_decoder, [X, MEMORY]),
    "TransformerDecoder": (2, {"norm_first": True}, jaxseq.apply_decoder, [X, MEMORY]),
    "Transformer": (
        2,
        {"num_encoder_layers": 1, "num_decoder_layers": 1},
        jaxseq.apply_transformer,
        [MEMORY, X],
    ),
}
CELLS = {"RNNCell": jaxseq.rnn_cell, "LSTMCell": jaxseq.lstm_cell, "GRUCell": jaxseq.gru_cell}


def as_variables(module):
    """Linen joins an index to the name before it."""
    leaves = jax.tree.leaves_with_path(module.params)
    named = {re.sub(r"\[(\d+)\]", r"_\1", jax.tree_util.keystr(p))[1:]: x for p, x in leaves}
    return {"params": flax.traverse_util.unflatten_dict(named, ".")}


def build(name, **extra):
    size, options, *_ = MODULES[name]
    module = getattr(jaxseq.nn, name)(4, size, **options, **extra, rngs=nnx.Rngs(0))
    return module, getattr(jaxseq.linen, name)(size, **options, **extra)


def differ(first, second):
    return not np.allclose(jax.tree.leaves(first)[0], jax.tree.leaves(second)[0])


def test_every_module_is_tested_in_both_apis():
    elsewhere = {"BatchNorm", "Conv", "CRF", "GroupNorm", "MLP"}
    assert set(jaxseq.nn.__all__) == set(jaxseq.linen.__all__) == {*MODULES, *CELLS, *elsewhere}


@pytest.mark.quick
@pytest.mark.parametrize("name", MODULES)
def test_modules_call_the_pure_function(name):
    (module, wrapper), (*_, apply, inputs) = build(name, dropout_rate=0.5), MODULES[name]
    expected, variables = apply(module.params, *inputs), as_variables(module)
    drawn = wrapper.init(jax.random.key(0), *inputs, deterministic=True)
    assert jax.tree.map(jnp.shape, drawn) == jax.tree.map(jnp.shape, variables)
    restored = flax.serialization.from_bytes(drawn, flax.serialization.to_bytes(variables))
    assert_close(wrapper.apply(restored, *inputs, deterministic=True), expected, 0)
    assert differ(module(*inputs), module(*inputs))
    assert differ(
        *(
            wrapper.apply(
                variables, *inputs, deterministic=False, rngs={"dropout": jax.random.key(i)}
            )
            for i in (0, 1)
        )
    )
    assert_close(nnx.view(module, deterministic=True)(*inputs), expected, 0)
    module.eval()
    assert_close(module(*inputs), expected, 0)


@pytest.mark.parametrize("name", list(MODULES)[3:])
def test_modules_step_like_their_causal_call(name):
    module, wrapper = build(name)
    crosses = "Decoder" in name or name == "Transformer"
    start = (MEMORY, 4) if crosses else (3, 4)
    expected = module(*MODULES[name][3]) if crosses else module(X, is_causal=True)
    for model in (module, wrapper.bind(as_variables(module))):
        assert_close(model.step(model.init_cache(*start), X)[1], expected)


@pytest.mark.quick
@pytest.mark.parametrize("name", CELLS)
def test_cells_work_inside_flax(name):
    cell = getattr(jaxseq.nn, name)(4, 3, rngs=nnx.Rngs(0))
    wrapper = getattr(jaxseq.linen, name)(3)
    x = normal(0, 2, 5, 4)
    expected, _ = jaxseq.scan_sequences(CELLS[name], cell.params, x)
    assert_close(nnx.RNN(cell)(x), expected)
    variables = {"params": {"cell": as_variables(cell)["params"]}}
    assert jax.tree.map(jnp.shape, linen.RNN(wrapper).init(jax.random.key(0), x)) == jax.tree.map(
        jnp.shape, variables
    )
    assert_close(linen.RNN(wrapper).apply(variables, x), expected)
    assert_zero(jax.jit(lambda: cell.initialize_carry((2, 4)))())


def test_crf_modules():
    module, tags = jaxseq.nn.CRF(4), X.with_flat_values(np.arange(6) % 4)
    module.assign(jax.tree.map(lambda x: normal(0, *x.shape), module.params))
    for model in (module, jaxseq.linen.CRF().bind(as_variables(module))):
        assert_close(model(X, tags), jaxseq.crf_log_likelihood(module.params, X, tags))
        assert_close(model.decode(X), jaxseq.crf_decode(module.params, X))


@pytest.mark.quick
def test_an_nnx_training_step_learns_and_draws_new_dropout():
    module, _ = build("GRU", dropout_rate=0.1)
    optimizer = nnx.Optimizer(module, optax.sgd(0.1), wrt=nnx.Param)

    @nnx.jit
    def step(module, optimizer):
        loss, gradients = nnx.value_and_grad(lambda module: jnp.square(module(X)[0].values).sum())(
            module
        )
        optimizer.update(module, gradients)
        return loss

    losses = [step(module, optimizer) for _ in range(10)]
    assert losses[-1] < losses[0] / 2
    assert module.rngs.count[...] == 10


def test_each_layer_has_its_own_weights():
    first, second = jaxseq.nn.TransformerEncoder(4, 2, num_layers=2, rngs=nnx.Rngs(0)).params.layers
    assert differ(first.attention.query, second.attention.query)
    assert differ(first.attention.query, first.attention.key)


def test_linen_refuses_another_width():
    _, wrapper = build("GRU")
    with pytest.raises(
        ValueError, match=r"need `layers_0_0/input_kernel` to be \(5, 9\), but it is \(4, 9\)"
    ):
        wrapper.apply(wrapper.init(jax.random.key(0), X), jnp.ones((1, 2, 5)))


@pytest.mark.parametrize("name", list(MODULES)[3:])
@pytest.mark.parametrize("batch_first", [True, False])
def test_batch_zero(name, batch_first):
    options = MODULES["Transformer"][1] if name == "Transformer" else {}
    module = getattr(jaxseq.nn, name)(512, 8, batch_first=batch_first, **options, rngs=nnx.Rngs(0))
    x, memory = (jnp.ones((0, n, 512) if batch_first else (n, 0, 512)) for n in (20, 10))
    none, mask = jnp.zeros(0, int), jnp.ones((0, 1, 20, 10), bool)
    if "Encoder" in name:
        inputs, shape, extras = [memory], memory.shape, {"lengths": none, "mask": mask[:, :, :10]}
    elif "Decoder" in name:
        inputs = [x, memory]
        shape = x.shape
        extras = {"lengths": none, "memory_lengths": [], "memory_mask": mask}
    elif name == "Transformer":
        inputs = [memory, x]
        shape = x.shape
        extras = {"src_lengths": none, "tgt_lengths": [], "memory_mask": mask}
    else:
        inputs = [x, memory]
        shape = x.shape
        extras = {"lengths": none, "key_lengths": [], "mask": mask}
    for extra in ({}, extras):

        def loss(module, inputs, extra=extra):
            y = module(*inputs, **extra)
            assert y.shape == shape
            return score(y)

        def mapped(module, inputs):
            return jax.vmap(loss, (None, 0))(module, [x[None][:0] for x in inputs]).sum()

        for differentiate in (
            jax.grad(loss, (0, 1)),
            jax.jit(jax.grad(loss, (0, 1))),
            jax.jit(jax.grad(mapped, (0, 1))),
        ):
            d_module, d_inputs = differentiate(module, inputs)
            assert_zero(d_module)
            assert [d.shape for d in d_inputs] == [x.shape for x in inputs]
