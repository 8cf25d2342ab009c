"""Further products in the scores, which a kernel computes unless they must be stored."""

import pytest

from tests.helpers import check_fused
from tests.patterns.products import CASES, computed


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", CASES)
def test_products_are_computed(name, dynamic):
    build, count = CASES[name]
    fn, args = build(70)
    site = check_fused(fn, *args, kernel="tiled", dynamic=dynamic)
    assert computed(site) == count and "remains in memory" not in site.reason
