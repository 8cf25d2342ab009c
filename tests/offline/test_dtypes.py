"""An export runs on other dtypes than its example's. Once rewritten, it is right there or raises."""

import pytest
import torch

from tests.helpers import INF, check, qkv, scores
from tests.offline.models import Wrapped
from tests.offline.test_rewrite import reloaded, rewritten

AT = torch.arange(24)


def padded(q, k, v, mask):
    return scores(q, k).masked_fill(mask == 0, -1e9).softmax(-1) @ v


def by_distance(q, k, v, at):
    return (scores(q, k) - (at[:, None] - at).abs().clamp(max=9).detach()).softmax(-1) @ v


def by_time(q, k, v, time):
    return scores(q, k).masked_fill(time[:, None] < time, -INF).softmax(-1) @ v


def fused(fn, *args, portable=False):
    program = torch.export.export(Wrapped(torch.no_grad()(fn) if portable else fn), args)
    return reloaded(rewritten(program, portable=portable)[0])


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize(
    ("fn", "example", "other"),
    [
        (padded, (AT < 9).long(), (AT < 9) / 2),
        (by_distance, AT, AT / 4),
        (by_distance, AT, AT.byte()),
        (by_time, AT.float(), AT + 1_700_000_000),
        (by_time, AT.float(), AT.double() + 1_700_000_000),
    ],
)
def test_a_mask_or_bias_whose_arithmetic_would_differ(fn, example, other, portable):
    module = fused(fn, *qkv(), example, portable=portable).module()
    check(fn, *qkv(), example, rewritten=module, train=False, wide=False)
    with pytest.raises(RuntimeError, match="dtype mismatch"), torch.enable_grad():  # an error leaves `no_grad` on
        module(*qkv(), other)


def test_the_operator_checks_a_file_that_has_no_assertions():
    module = fused(by_distance, *qkv(), AT).module()
    for node in module.graph.find_nodes(op="call_function", target=torch.ops.aten._assert_tensor_metadata.default):
        module.graph.erase_node(node)
    module.recompile()
    with pytest.raises(TypeError, match="exported with a mask or bias of ints"):
        module(*qkv(), AT / 4)


@pytest.mark.parametrize("portable", [False, True])
def test_half_precision_with_a_mask_of_floats(portable):
    args = *qkv(), (AT < 9).float()
    module = fused(padded, *args, portable=portable).module()
    check(padded, *(x.bfloat16() for x in args), rewritten=module, train=False)


def test_float64():
    mask, doubles = (AT < 9).long(), [x.double() for x in qkv()]
    torch.testing.assert_close(
        fused(padded, *qkv(), mask, portable=True).module()(*doubles, mask), padded(*doubles, mask)
    )
    with pytest.raises(TypeError, match=r"and not torch\.float64"):
        fused(padded, *qkv(), mask).module()(*doubles, mask)
