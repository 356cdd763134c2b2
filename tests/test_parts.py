"""Transformer modules as sums of their parts: new kinds of part, and parts that users swap in."""

import inspect

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx
from jax.sharding import AxisType

import jaxseq
from tests.helpers import assert_close, assert_zero, normal, ragged, score

X, MEMORY = ragged(0, [3, 0, 2], 4, spare=1), ragged(1, [1, 4, 2], 4)
LLAMA = {"norm": "rms", "gated_mlp": True, "activation": "silu", "norm_first": True}


def alibi(score, head, q, k):
    return score - (head + 1) * jnp.abs(q - k)


def build(kind=jaxseq.nn.TransformerEncoder, **options):
    module = kind(4, 2, **options, rngs=nnx.Rngs(0))
    leaves, tree = jax.tree.flatten(module.params)
    module.assign(tree.unflatten(0.5 * normal(i, *x.shape) for i, x in enumerate(leaves)))
    return module


class Wrapped(nnx.Module):
    """Changes nothing, but has to be called."""

    def __init__(self, inner):
        self.inner, self.calls = inner, nnx.Variable(jnp.zeros(()))

    def __call__(self, *inputs, **options):
        self.calls[...] += 1
        return self.inner(*inputs, **options)


def test_rms_norm_a_gated_mlp_and_a_score_mod_equal_their_formulas():
    layer = build(jaxseq.nn.TransformerEncoderLayer, **LLAMA, attention_scale=0.3, use_bias=False)
    p = jax.tree.map(np.float64, layer.params)

    def alone(x, is_causal=False):
        def norm(x, norm):
            return x / np.sqrt((x**2).mean(1, keepdims=True) + 1e-5) * norm.scale

        h, at = norm(x, p.attention_norm), np.arange(len(x))
        parts = p.attention.query, p.attention.key, p.attention.value
        q, k, v = ((h @ part.kernel).reshape(len(x), 2, 2) for part in parts)
        scores = 0.3 * np.einsum("qhd,khd->hqk", q, k)
        weights = np.exp(scores - np.arange(1, 3)[:, None, None] * abs(at[:, None] - at))
        weights = np.tril(weights) if is_causal else weights
        attended = np.einsum("hqk,khd->qhd", weights / weights.sum(2, keepdims=True), v)
        x = x + attended.reshape(x.shape) @ p.attention.output.kernel
        h = norm(x, p.mlp_norm)
        gate = h @ p.mlp.gate.kernel
        return x + (gate / (1 + np.exp(-gate)) * (h @ p.mlp.up.kernel)) @ p.mlp.down.kernel

    expected = np.concatenate([alone(x) for x in X.to_list()])
    assert_close(layer(X, score_mod=alibi).values[:5], expected)
    expected = alone(X[0], is_causal=True)
    cache, first = layer.step(layer.init_cache(1, 4), X[0][None, :1], score_mod=alibi)
    assert_close(layer.step(cache, X[0][None, 1:], score_mod=alibi)[1][0], expected[1:3])
    assert_close(first[0], expected[:1])


def test_every_part_can_be_called_in_place_of_being_read():
    decoder = build(jaxseq.nn.TransformerDecoder, num_layers=3, final_norm=True, rotary_base=10.0)
    run = nnx.jit(nnx.value_and_grad(lambda x, m: score(m(x, MEMORY, window=1)), allow_int=True))
    expected = run(X, decoder)
    first, second, third = decoder.layers
    swaps = [(first.attention, "query"), (first.cross_attention, "value"), (first.mlp, "down")]
    swaps += [(first, "mlp_norm"), (second, "attention"), (second, "cross_attention")]
    for parent, name in [*swaps, (second, "mlp"), (decoder, "norm")]:
        setattr(parent, name, Wrapped(getattr(parent, name)))
    decoder.layers[2] = Wrapped(third)
    loss, gradient = run(X, decoder)
    assert_close((loss, gradient.values), (expected[0], expected[1].values))
    decoder(X, MEMORY)
    calls = [m.calls[...] for _, m in nnx.iter_graph(decoder) if isinstance(m, Wrapped)]
    assert calls == [2] * 9


def test_lora_trains_alone_and_serves_a_cache_in_a_buffer_of_many_chunks():
    encoder, x = build(), ragged(0, [100, 0, 70], 4, spare=130)
    merged, attention = nnx.clone(encoder), encoder.layers[0].attention
    lora = nnx.LoRA(4, 2, 4, base_module=attention.query, rngs=nnx.Rngs(1))
    lora.lora_b[...] = normal(0, 2, 4)
    attention.query = lora
    merged.layers[0].attention.query.kernel[...] += lora.lora_a[...] @ lora.lora_b[...]

    def gradient(model, wrt):
        return nnx.jit(nnx.grad(lambda m: score(m(x)), argnums=nnx.DiffState(0, wrt)))(model)

    d_kernel = gradient(merged, nnx.Param)["layers"][0]["attention"]["query"]["kernel"][...]
    expected = d_kernel @ lora.lora_b[...].T, lora.lora_a[...].T @ d_kernel
    assert_close(gradient(encoder, nnx.LoRAParam), expected, 1e-4)
    step = nnx.jit(lambda m: m.step(m.init_cache(3, 4), X)[1])
    assert_close(step(encoder), step(merged))


def test_a_part_that_cannot_be_used_is_refused_by_name():
    encoder = build()
    layer = encoder.layers[0]
    layer.mlp = nnx.Conv(4, 4, 3, rngs=nnx.Rngs(0))
    for use in (lambda: encoder(X), lambda: encoder.params, lambda: encoder.assign(build().params)):
        with pytest.raises((ValueError, TypeError), match=r"layers\.0\.mlp"):
            use()
    layer.mlp = nnx.Linear(4, 1, rngs=nnx.Rngs(0))
    with pytest.raises(ValueError, match=r"layers\.0\.mlp` must map 4 features to 4"):
        encoder(X)
    layer.mlp = Wrapped(layer.mlp)
    with pytest.raises(ValueError, match=r"layers\.0\.mlp.*features=4"):
        encoder(X)
    layer.mlp, layer.attention = jnp.tanh, Wrapped(layer.attention)
    with pytest.raises(TypeError, match=r"layers\.0\.attention"):
        encoder.init_cache(3, 4)


@pytest.mark.quick
def test_a_calls_mode_reaches_a_swapped_part():
    layer = build(jaxseq.nn.TransformerEncoderLayer)
    run = nnx.jit(lambda layer, **mode: layer(X, **mode).values, static_argnames="deterministic")
    expected = run(layer)
    layer.mlp = Wrapped(nnx.Sequential(layer.mlp, nnx.Dropout(0.5, rngs=nnx.Rngs(0))))
    assert not np.allclose(run(layer), run(layer))
    assert_close(run(layer, deterministic=True), expected)
    with pytest.raises(TypeError, match="`mlp` draws random numbers"):
        layer(X, rngs=nnx.Rngs(0))
    layer.mlp = layer.mlp.inner
    layer.eval()
    assert_close(run(layer), expected)


def test_each_part_drops_by_its_own_mode():
    encoder = build(num_layers=2, dropout_rate=0.5)
    expected = encoder(X, deterministic=True)
    encoder.layers[0].eval()
    assert not np.allclose(encoder(X).values, expected.values)
    encoder.layers[1].eval()
    assert_close(encoder(X), expected)


@pytest.mark.parametrize("axis_type", [AxisType.Auto, AxisType.Explicit])
def test_weights_sharded_over_two_devices_give_the_unsharded_result(axis_type):
    def run(init):
        encoder = jaxseq.nn.TransformerEncoder(4, 2, kernel_init=init, rngs=nnx.Rngs(0))
        return encoder(ragged(0, [90, 50], 4, spare=3)), encoder.layers[0].mlp.up.kernel[...]

    init = nnx.initializers.lecun_normal()
    with jax.set_mesh(jax.make_mesh((2,), ("model",), (axis_type,))):
        sharded = run(nnx.with_partitioning(init, (None, "model")))
    assert sharded[1].addressable_shards[0].data.shape == (4, 8)
    assert_close(sharded, run(init))


def test_a_half_precision_projection_takes_an_orthogonal_initializer():
    options = {"kernel_init": jax.nn.initializers.orthogonal(), "param_dtype": jnp.bfloat16}
    kernel = jaxseq.nn.MultiHeadAttention(4, 2, **options, rngs=nnx.Rngs(0)).query.kernel[...]
    assert kernel.dtype == jnp.bfloat16
    assert_close(np.float32(kernel).T @ np.float32(kernel), np.eye(4), 0.02)


def test_nan_in_masked_memory_reaches_no_gradient():
    layer, memory = build(jaxseq.nn.TransformerDecoderLayer), normal(1, 1, 3, 4)
    memory[0, 2] = np.nan
    mask, x = np.array([True, True, False]).reshape(1, 1, 1, 3), normal(0, 1, 2, 4)
    gradient = nnx.jit(nnx.grad(lambda m, memory, mask: score(m(x, memory, memory_mask=mask))))
    assert_close(gradient(layer, memory, mask), gradient(layer, memory[:, :2], None))


def test_linen_takes_parts_as_fields_and_keeps_partitioning():
    init = linen.with_partitioning(linen.initializers.lecun_normal(), (None, "model"))
    mlp = linen.Dense(4, kernel_init=linen.initializers.zeros)
    layer = jaxseq.linen.TransformerEncoderLayer(2, mlp=mlp, kernel_init=init)
    encoder = jaxseq.linen.TransformerEncoder(2, layers=[layer], final_norm=True)
    variables = jax.jit(encoder.init)(jax.random.key(0), X)
    weights = variables["params"]["layers_0"]
    assert weights["attention"]["key"]["kernel"].names == (None, "model")
    assert_zero(weights["mlp"])
    gradient = jax.jit(jax.grad(lambda v: score(encoder.apply(v, X))))(variables)
    assert gradient["params"]["layers_0"]["mlp"]["kernel"].any()


def test_linens_interceptors_see_every_part():
    encoder, seen = jaxseq.linen.TransformerEncoder(2, **LLAMA), set()
    variables = jax.jit(encoder.init)(jax.random.key(0), X)

    def watch(call, args, kwargs, context):
        if context.method_name == "__call__":
            seen.add("/".join(context.module.path[1:]))
        return call(*args, **kwargs)

    with linen.intercept_methods(watch):
        y = jax.jit(lambda v: encoder.apply(v, X, score_mod=alibi))(variables)
    assert {"attention", "attention/query", "mlp", "mlp/gate", "mlp_norm"} <= seen
    assert_close(y, encoder.apply(variables, X, score_mod=alibi))


@pytest.mark.parametrize(
    ("name", "init"),
    [
        ("MultiHeadAttention", jaxseq.init_attention),
        ("TransformerEncoderLayer", jaxseq.init_encoder_layer),
        ("TransformerDecoderLayer", jaxseq.init_decoder_layer),
        ("TransformerEncoder", jaxseq.init_encoder),
        ("TransformerDecoder", jaxseq.init_decoder),
        ("Transformer", jaxseq.init_transformer),
    ],
)
def test_modules_have_the_options_and_defaults_of_their_function(name, init):
    def defaults(fn):
        return {x.name: x.default for x in inspect.signature(fn).parameters.values()}

    options = {name: x for name, x in defaults(init).items() if x is not inspect.Parameter.empty}
    assert options.items() <= defaults(getattr(jaxseq.nn, name).__init__).items()
    inferred = {"key_features": None, "value_features": None}
    assert options.items() <= (defaults(getattr(jaxseq.linen, name)) | inferred).items()
