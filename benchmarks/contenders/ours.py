"""jaxseq, through each interface that users call."""

import re
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx, traverse_util

import jaxseq
from benchmarks.contenders import in_jax
from benchmarks.workloads import Runner, Workload, mask_of


def new_module(workload: Workload, api: Any, rngs: nnx.Rngs | None = None) -> Any:
    width = workload.width
    options = {"num_layers": workload.layers, "dropout_rate": workload.dropout}
    if workload.recurrent:
        kind, size = getattr(api, workload.kind.upper()), width
        options["bidirectional"] = workload.bidirectional
    else:
        kind = getattr(api, f"Transformer{workload.kind.title()}")
        size = workload.heads
    options["param_dtype"] = jnp.dtype(workload.dtype)
    return kind(size, **options) if api is jaxseq.linen else kind(width, size, **options, rngs=rngs)


def build_module(workload: Workload) -> Any:
    module = new_module(workload, jaxseq.nn, nnx.Rngs(0))
    state = {
        key: workload.weight(key, x.shape) for key, x in jaxseq.interop.state_dict(module).items()
    }
    return jaxseq.interop.load_state_dict(module, state)


def as_ragged(workload: Workload) -> list[jaxseq.Ragged]:
    """Every batch in the same capacity."""
    rows = ((x[mask_of(n)].astype(jnp.dtype(workload.dtype)), n) for x, n in workload.batches())
    sizes = {"capacity": workload.capacity, "max_length": workload.max_length}
    return [jaxseq.Ragged(*pair, **sizes) for pair in rows]


def pure(workload: Workload, params: Any, x: Any, lengths: Any = None, **options: Any) -> Any:
    if workload.dropout:  # A key that the compiler cannot know.
        seed = jax.tree.leaves(x)[-1].ravel()[0].astype(jnp.int32)
        options |= {"dropout_rate": workload.dropout, "dropout_key": jax.random.key(seed)}
    if workload.recurrent:
        return jaxseq.apply_recurrent(params, x, lengths, **options)[0]
    if workload.kind == "decoder":
        return jaxseq.apply_decoder(
            params, x, x, lengths=lengths, memory_lengths=lengths, **options
        )
    return jaxseq.apply_encoder(params, x, lengths, **options)


def _rows(y: Any) -> jax.Array:
    return jax.tree.leaves(y)[0]


def _on_ragged(workload: Workload, train: bool, apply: Any, weights: Any, **options: Any) -> Runner:
    batches = [(x,) for x in as_ragged(workload)]
    total = workload.lengths[0].sum()
    rows = lambda *args: _rows(apply(*args))  # noqa: E731
    return in_jax.runner(workload, train, rows, weights, batches, lambda y: y[:total], **options)


def function(workload: Workload, train: bool) -> Runner:
    return _on_ragged(workload, train, partial(pure, workload), build_module(workload).params)


def in_float32(workload: Workload, train: bool) -> Runner:
    return function(replace(workload, dtype="float32"), train)


def cudnn(workload: Workload, train: bool) -> Runner:
    apply = partial(pure, workload, implementation="cudnn")
    return _on_ragged(workload, train, apply, build_module(workload).params)


def padded(workload: Workload, train: bool) -> Runner:
    apply = partial(pure, workload)
    params = build_module(workload).params
    return in_jax.runner(workload, train, apply, params, workload.batches())


def packed(workload: Workload, train: bool) -> Runner:
    batches = [
        (jaxseq.pack_padded_sequence(*batch, batch_first=True),) for batch in workload.batches()
    ]

    def tokens(data: Any) -> Any:
        return np.concatenate(jaxseq.unpack_sequence(batches[0][0]._replace(data=data)))

    params = build_module(workload).params
    return in_jax.runner(
        workload, train, lambda *a: pure(workload, *a).data, params, batches, tokens
    )


def module(workload: Workload, train: bool) -> Runner:
    return _on_ragged(
        workload, train, lambda model, x: model(x), build_module(workload), jit=nnx.jit
    )


def eager(workload: Workload, train: bool) -> Runner:
    return _on_ragged(
        workload, train, lambda model, x: model(x), build_module(workload), jit=lambda fn: fn
    )


def linen(workload: Workload, train: bool) -> Runner:
    # Linen names the items of a list `layers_0`, where NNX nests them.
    paths = {
        re.sub(r"/(?=\d)", "_", "/".join(map(str, path))): weight[...]
        for path, weight in nnx.to_flat_state(nnx.state(build_module(workload), nnx.Param))
    }
    params = traverse_util.unflatten_dict(paths, sep="/")
    return _on_ragged(workload, train, new_module(workload, jaxseq.linen).apply, {"params": params})


def hand_built(workload: Workload, train: bool) -> Runner | None:
    """The encoder as a user would write it, from Flax's modules, `map` and attention."""
    if workload.kind != "encoder":
        return None

    def block(layer: Any, x: jaxseq.Ragged) -> jaxseq.Ragged:
        attention, mlp = layer.attention, layer.mlp
        parts = attention.query, attention.key, attention.value
        heads = x.map(lambda h: [part(h).reshape(len(h), 4, workload.width // 4) for part in parts])
        attended = jaxseq.dot_product_attention(*heads)
        x = x + attended.map(lambda h: attention.output(jax.lax.collapse(h, 1)))
        x = x.map(layer.attention_norm)
        return (x + x.map(lambda h: mlp.down(nnx.relu(mlp.up(h))))).map(layer.mlp_norm)

    def apply(encoder: Any, x: jaxseq.Ragged) -> jaxseq.Ragged:
        for layer in encoder.layers:
            x = block(layer, x)
        return x

    return _on_ragged(workload, train, apply, build_module(workload))


def token_wise(workload: Workload, train: bool) -> Runner:
    """An MLP through `map`, in a buffer `capacity_factor` times its tokens."""

    def apply(mlp: Any, x: jaxseq.Ragged) -> jaxseq.Ragged:
        return x.map(lambda h: mlp.down(nnx.relu(mlp.up(h))))

    return _on_ragged(workload, train, apply, build_module(workload).layers[0].mlp)


def token_wise_snug(workload: Workload, train: bool) -> Runner:
    return token_wise(replace(workload, capacity_factor=1), train)


def mapped(workload: Workload, train: bool) -> Runner:
    """`vmap` over four parts of each batch."""
    parts = [list(zip(np.split(x, 4), np.split(n, 4), strict=True)) for x, n in workload.batches()]
    room = max(n.sum() for batch in parts for _, n in batch)
    ragged = [
        [jaxseq.Ragged.from_padded(*part, capacity=room) for part in batch] for batch in parts
    ]
    batches = [(jax.tree.map(lambda *xs: np.stack(xs), *batch),) for batch in ragged]
    apply = jax.vmap(lambda params, x: pure(workload, params, x).values, (None, 0))

    def tokens(y: Any) -> Any:
        return np.concatenate([rows[: n.sum()] for rows, (_, n) in zip(y, parts[0], strict=True)])

    return in_jax.runner(workload, train, apply, build_module(workload).params, batches, tokens)


def custom_cell(workload: Workload, train: bool) -> Runner:
    """One LSTM layer, written as a user would."""

    def cell(params: Any, state: Any, x: jax.Array) -> Any:
        gates = x @ params.input_kernel + state[0] @ params.recurrent_kernel + params.bias
        admit, forget, candidate, emit = jnp.split(gates, 4, axis=1)
        c = jax.nn.sigmoid(forget) * state[1] + jax.nn.sigmoid(admit) * jnp.tanh(candidate)
        h = jax.nn.sigmoid(emit) * jnp.tanh(c)
        return (h, c), h

    def apply(params: Any, x: Any) -> Any:
        return jaxseq.scan_sequences(cell, params, x, tuple(params.zero_state(len(x))))

    return _on_ragged(workload, train, apply, build_module(workload).params.layers[0][0])


def exported(workload: Workload, train: bool) -> Runner | None:
    from benchmarks.contenders.ort import session_runner

    if train:
        return None
    apply = partial(pure, workload, build_module(workload).params)
    batches = workload.batches()
    model = jaxseq.onnx.export(
        lambda x, lengths: apply(x, lengths), *batches[0]
    ).SerializeToString()
    return session_runner(workload, [model] * len(batches), batches)
