"""Jobs other than a layer's forward and backward pass, in jaxseq. See also `jobs_pytorch`."""

import os
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxseq
from benchmarks.contenders import in_jax, ours
from benchmarks.workloads import Runner, Workload


def decode(workload: Workload, train: bool, beam_size: int = 1) -> Runner:
    def run(params: Any, table: Any, head: Any, memory: Any) -> Any:
        def step(cache: Any, tokens: Any) -> Any:
            cache, y = jaxseq.step_transformer(params, cache, table[tokens][:, None])
            return cache, y[:, 0] @ head

        args = step, jaxseq.init_decoder_cache(params, memory, 32), jnp.arange(len(memory))
        if beam_size == 1:
            return jaxseq.greedy_decode(*args, max_length=32).values.reshape(len(memory), 32)
        return jaxseq.beam_search(*args, beam_size=beam_size, max_length=32)[1]

    weights = ours.build_module(workload).params, *workload.vocabulary()
    return Runner(
        in_jax.calls(jax.jit(run), [(*weights, x) for x in ours.as_ragged(workload)]), np.asarray
    )


beam = partial(decode, beam_size=4)


def stream(workload: Workload, train: bool) -> Runner:
    params = ours.build_module(workload).params
    step = jax.jit(lambda params, state, x: jaxseq.apply_recurrent(params, x, initial_state=state))
    batches = [(params, params.zero_state(workload.batch), x[:, :1]) for x, _ in workload.batches()]
    return Runner(in_jax.calls(step, batches), lambda result: result[0])


def crf(workload: Workload, train: bool) -> Runner:
    tags = workload.width
    params = jaxseq.CRFParams(workload.weight("moves", (tags, tags)), *np.zeros((2, tags), "f"))

    def loss(params: Any, x: Any) -> Any:
        return jaxseq.crf_log_likelihood(params, x, x.with_flat_values(x.values.argmax(1))).sum()

    run = jax.jit(jax.grad(loss) if train else loss)
    return Runner(
        in_jax.calls(run, [(params, x) for x in ours.as_ragged(workload)]),
        lambda y: jax.tree.leaves(y)[0],
    )


def convert(workload: Workload, train: bool) -> Runner:
    """From padded to flat and back, as separate calls."""

    def run(x: Any, lengths: Any) -> Any:
        return (
            jaxseq.Ragged.from_padded(x, lengths, capacity=capacity)
            .to_padded(x.shape[1])
            .block_until_ready()
        )

    capacity = workload.capacity
    return Runner([partial(run, jnp.asarray(x), n) for x, n in workload.batches()], np.asarray)


def batcher(workload: Workload, train: bool) -> Runner:
    dealer = jaxseq.data.Batcher(workload.token_lists(), capacity=1280, batch_size=64)
    return Runner([lambda: list(dealer.epoch(0))])


def tagger(workload: Workload, train: bool) -> Runner | None:
    """Every step of one epoch of `configs/ewt_tagger.toml`, batching and optimiser included."""
    from jaxseq.train import batches, predictor, update

    if (loaded := load_treebank()) is None:
        return None
    task, examples = loaded
    config = task.config.train
    mesh = jaxseq.parallel.data_mesh()
    network = predictor.Network(task)
    rows = [task.inputs.encode(x) | task.targets(x) for x in examples]
    depths, slots = task.inputs.depths | {"labels": 1}, config.batch_size // mesh.size
    dealer = batches.Batches(rows, depths, slots, seed=config.seed, num_shards=mesh.size)
    optimizer = update.make_optimizer(config, 10_000)
    weights = network.draw()
    step = update.make_update(network, optimizer, mesh, 0)
    state = jaxseq.parallel.replicate(jax.device_get((weights, optimizer.init(weights))), mesh)

    def run(plan: Any) -> None:
        nonlocal state
        for indices in plan:
            state, loss = step(
                state, jaxseq.parallel.shard(dealer.gather(indices), mesh), np.int32(0)
            )
            float(loss)

    run(dealer.plan(0))  # Batches may have several shapes, and each is compiled.
    return Runner([lambda: run(dealer.plan(0))], warm_up=slice(0))


def load_treebank() -> Any:
    from jaxseq.train import config, readers, tasks

    if not (path := os.environ.get("JAXSEQ_TREEBANK")):
        return None
    settings = config.load_config("ewt_tagger", [f"data.train={path}"])
    examples = readers.read_examples(path, settings)
    return tasks.TASKS["tagging"].fit(settings, examples), examples
