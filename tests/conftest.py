import pytest

import moeplace
from moeplace import reference

pytest.register_assert_rewrite("ledger", "models")


@pytest.fixture(params=[moeplace, reference], ids=["rust", "reference"])
def impl(request):
    """Each implementation of placement in turn."""
    return request.param
