"""Strict settings for every test, and the names that docstring examples use."""

import gc
import os

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings

import jaxseq

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
gc.set_threshold(50_000, 20, 100)  # Tracing makes many objects, and few cycles.

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--default-compiler",
        action="store_true",
        help="compile with the optimisations and the precision that users have, which is slower",
    )
    parser.addoption(
        "--exhaustive", action="store_true", help="also run the slow variants of other tests"
    )


def pytest_runtest_setup(item):
    if item.get_closest_marker("exhaustive") and not item.config.getoption("--exhaustive"):
        pytest.skip("It runs with --exhaustive.")


def pytest_configure(config):
    if config.getoption("--default-compiler"):
        return
    jax.config.update("jax_default_matmul_precision", "highest")
    # Tests are small, so their time is the compiler's.
    jax.config.update("jax_disable_most_optimizations", True)
    os.environ["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "1"  # For the processes that tests start.
    if jax.__version__.startswith("0.12."):  # Later versions may not know these flags.
        quick = "--xla_backend_extra_options=xla_cpu_disable_tiled_emitter=true"
        quick += " --xla_cpu_parallel_codegen_split_count=1"
        os.environ["XLA_FLAGS"] = f"{quick} {os.environ.get('XLA_FLAGS', '')}"


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxseq=jaxseq, nnx=nnx)
