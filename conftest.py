"""Strict settings for every test, and the names that docstring examples use."""

import jax
import jax.numpy as jnp
import pytest
from flax import nnx
from hypothesis import HealthCheck, settings

import jaxseq

jax.config.update("jax_num_cpu_devices", 4)
jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Tests are small, so their time is the compiler's.
jax.config.update("jax_disable_most_optimizations", True)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=25,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _example_names(doctest_namespace):
    doctest_namespace.update(jax=jax, jnp=jnp, jaxseq=jaxseq, nnx=nnx)
