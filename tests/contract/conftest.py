import jax
import pytest

from tests.contract.cases import CASES, INTEGER_CASES, VARIANTS
from tests.contract.harness import compiled

QUICK = {"lstm", "modern_encoder", "pool"}


def _parameter(case):
    marks = [pytest.mark.xdist_group(case.name), *[pytest.mark.quick] * (case.name in QUICK)]
    return pytest.param(case, id=case.name, marks=marks)


@pytest.fixture(scope="package", params=[_parameter(case) for case in CASES + INTEGER_CASES])
def case(request):
    """Each case's tests run together, and share its compiled programs."""
    yield request.param
    compiled.cache_clear()
    jax.clear_caches()


@pytest.fixture
def transformed(case, request):
    """For a test that compiles its case under one more transform."""
    if case.name in VARIANTS and not request.config.getoption("--exhaustive"):
        pytest.skip("It runs with --exhaustive.")


@pytest.fixture
def params(case):
    return case.init()
