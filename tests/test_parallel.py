"""Gradients over several devices and processes against one device's."""

import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxseq
from jaxseq import parallel
from tests.helpers import assert_close, normal, randomised

SEQUENCES = [normal(seed, length, 4) for seed, length in enumerate([9, 2, 4])]


def shard_loss(params, x):
    y = jaxseq.apply_encoder(params[1], jaxseq.apply_recurrent(params[0], x)[0])
    return jnp.sin(y.values).sum(), x.lengths.sum()


def compare_with_one_device(mesh):
    params = (
        randomised(jaxseq.init_gru, 4, 2, bidirectional=True),
        randomised(jaxseq.init_encoder, 4, 2),
    )
    (batch,) = jaxseq.data.Batcher(
        SEQUENCES, capacity=12, batch_size=2, num_shards=mesh.size
    ).epoch(0)
    assert sorted(batch.mask.sum(1)) == [0, 1, 1, 1]
    run = jax.jit(jax.value_and_grad(parallel.mean_over_shards(shard_loss, mesh)))
    together = run(parallel.replicate(params, mesh), parallel.shard(batch.data, mesh))
    whole = jaxseq.Ragged.from_list(SEQUENCES)
    assert_close(
        together, jax.jit(jax.value_and_grad(lambda p: jnp.divide(*shard_loss(p, whole))))(params)
    )


@pytest.mark.quick
def test_four_devices_with_an_empty_shard():
    compare_with_one_device(jax.sharding.Mesh(jax.devices("cpu"), ("data",)))


@pytest.mark.exhaustive
def test_two_processes_over_loopback():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    hosts = [subprocess.Popen([sys.executable, "-m", __name__, address, index]) for index in "01"]
    try:
        assert [host.wait(timeout=240) for host in hosts] == [0, 0]
    finally:
        for host in hosts:
            host.kill()


def test_a_batch_needs_a_shard_for_each_device():
    with pytest.raises(ValueError, match="`batch` must be"):
        parallel.shard(np.ones((jax.device_count() * 2, 3)), parallel.data_mesh())


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_disable_most_optimizations", True)
    jax.distributed.initialize(
        sys.argv[1], 2, int(sys.argv[2]), coordinator_bind_address=sys.argv[1]
    )
    compare_with_one_device(parallel.data_mesh())
