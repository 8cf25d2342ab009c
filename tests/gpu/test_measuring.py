"""The option `measure` on a GPU, and direct calls that go straight to a launch plan."""

import math

import pytest
import torch

import attnrewrite
from tests.helpers import compiled, qkv
from tests.report.models import layers

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("error:attnrewrite")]


@pytest.mark.parametrize("trains", [False, True])
def test_each_group_is_timed_under_inductor(trains):
    model, x = layers().to("cuda", torch.bfloat16), qkv(1024)[0].to("cuda", torch.bfloat16)
    with torch.set_grad_enabled(trains):
        with attnrewrite.record() as report:
            out = compiled(model, measure=True, compiler="inductor")(x)
        torch.testing.assert_close(out, compiled(model, compiler="inductor")(x))
    wanted = torch.cuda.get_device_name(), "inductor", trains
    assert [(t.count, t.device, t.compiler, t.with_backward) for t in report.timings] == [(2, *wanted), (1, *wanted)]
    assert all(0 < ms < math.inf for t in report.timings for ms in (t.before_ms, t.after_ms)) and not report.warnings


def test_a_direct_call_with_a_plan_is_listed(monkeypatch):
    def call():
        return attnrewrite.functional.attention(*args, window=(5, 0))

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    args = [x.to("cuda", torch.bfloat16).transpose(1, 2) for x in qkv(256, dim=64)]
    call(), call()
    with attnrewrite.record() as report:
        call()
    assert [(x.call, x.kernel) for x in report.fused] == [("attnrewrite.functional.attention", "triton")]
