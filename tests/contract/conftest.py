import jax
import pytest

from tests.contract.cases import CASES, INTEGER_CASES, VARIANTS
from tests.contract.harness import compiled

QUICK = {"lstm", "pool"}


def _parameter(case):
    marks = [pytest.mark.xdist_group(case.name), *[pytest.mark.quick] * (case.name in QUICK)]
    marks += [pytest.mark.exhaustive] * (case.name in VARIANTS)
    return pytest.param(case, id=case.name, marks=marks)


@pytest.fixture(scope="package", params=[_parameter(case) for case in CASES + INTEGER_CASES])
def case(request):
    """Each case's tests run together, and share its compiled programs."""
    yield request.param
    compiled.cache_clear()
    jax.clear_caches()


@pytest.fixture
def params(case):
    return case.init()
