import pytest

from attnrewrite.kernels import Target
from attnrewrite.planning.edges import EdgeWork, doubt

HOPPER, AMPERE = Target("cuda", (9, 0)), Target("cuda", (8, 0))
LARGE = EdgeWork(edges=1_200_000, width=256, scatters=True, has_dots=True, trains=False)


@pytest.mark.parametrize(
    ("changes", "target", "because"),
    [
        ({}, HOPPER, None),
        ({"edges": 300_000, "trains": True}, HOPPER, None),
        ({"edges": 300_000}, HOPPER, "so few"),
        ({"edges": 300_000, "trains": True, "has_dots": False}, HOPPER, "so few"),
        ({"edges": 5_000_000, "width": 64}, HOPPER, "so few"),
        ({"scatters": False, "trains": True}, HOPPER, "as fast"),
        ({"edges": None}, HOPPER, "must be known"),
        ({}, AMPERE, "only on Hopper"),
    ],
)
def test_on_a_gpu_only_large_edge_lists_pay(changes, target, because):
    reason = doubt(LARGE._replace(**changes), target)
    assert because in reason if because else reason is None
