"""The Triton kernel of `scan`. Without a GPU it runs in the interpreter, which takes only float16."""

from unittest import mock

import pytest
import torch

from attnrewrite.kernels.scan import fused
from tests.helpers import INF, TRITON_DEVICE, check, check_fused, compiled, grid, needs_triton, qkv, results, scores
from tests.kernels import test_scan as scans

pytestmark = [needs_triton, pytest.mark.filterwarnings("error:attnrewrite")]
DTYPES = [torch.float16, torch.bfloat16][: 1 + torch.cuda.is_available()]
CAUSAL = ["causal", "retention", "gated", "from_the_last_key", "strictly_earlier", "power_of_a_number"]


@pytest.fixture(autouse=True)
def kernel_calls(monkeypatch):
    monkeypatch.setattr(fused, "runs_on", lambda device: True)
    monkeypatch.setattr(fused, "_failed", set())
    with mock.patch.object(fused.on_triton, "plans", wraps=fused.on_triton.plans) as run:
        yield run


def with_constants(weigh, n, m=None, dtype=torch.float16, **shape):
    *args, rate, g = (x.to(TRITON_DEVICE) for x in scans.inputs(n, m, dtype, **shape))
    return lambda q, k, v: scans.weighed(weigh)(q, k, v, -rate.abs() / 4, g), *args


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CAUSAL)
def test_spellings(name, dtype, kernel_calls):
    more_keys = 0 if name == "gated" else 70
    shape = {"batch": 1, "heads": 2, "kv_heads": 1, "dim": 20, "value_dim": 72}
    check_fused(*with_constants(scans.TAKEN[name], 270, 270 + more_keys, dtype, **shape), kernel="scan")
    assert kernel_calls.call_count == 4


@pytest.mark.parametrize("diagonal", [-70, 75])
def test_queries_and_keys_that_meet_none(diagonal, kernel_calls):
    check_fused(*with_constants(lambda s, *_: s.tril(diagonal), 200, 130, batch=1, heads=2), kernel="scan")
    assert kernel_calls.call_count == 4


@pytest.mark.parametrize(("name", "keys"), [("gated", 70), ("from_the_last_key", 90), ("causal", 50), ("causal", 99)])
def test_pytorch_stands_in(name, keys, kernel_calls):
    kernel_calls.side_effect = RuntimeError("no compiler")
    with pytest.warns(UserWarning, match="no compiler"):
        check_fused(*with_constants(scans.TAKEN[name], 70, keys), kernel="scan")
    assert kernel_calls.call_count == 1


def test_a_learned_decay_takes_the_steps_of_pytorch(kernel_calls):
    args = (x.to(TRITON_DEVICE) for x in scans.inputs(dtype=torch.float16))
    check_fused(scans.weighed(scans.retention), *args, kernel="scan")
    assert not kernel_calls.called


@pytest.mark.parametrize("decays", [False, True])
def test_states_beyond_the_range_of_float16(decays, kernel_calls):
    def attend(q, k, v):
        i, j = grid(q, k)
        return (q @ k.mT * ((0.999 ** (i - j)).to(q.dtype) if decays else 1)).tril() @ v

    q, k, v = qkv(200, dim=8, batch=1, heads=1)
    args = (x.to(TRITON_DEVICE, torch.float16) for x in (q * 1e-3, k + 100, v + 100))
    check_fused(attend, *args, kernel="scan", train=False)
    assert kernel_calls.called


@pytest.mark.parametrize("poison", [torch.nan, INF])
def test_a_key_reaches_no_earlier_query_and_no_other_sample(poison):
    attend, q, k, v = with_constants(lambda s, i, j, *_: s.masked_fill(j > i, 0), 200, heads=1)
    k[1, :, 140] = poison
    ours, eager = (results(fn, (q, k, v), False)[0] for fn in (compiled(attend, kernel="scan"), attend))
    assert torch.equal(ours.isfinite(), eager.isfinite())


def test_one_graph_trains_at_all_lengths(kernel_calls):
    def attend(q, k, v):
        return scans.from_the_last_key(scores(q, k), *grid(q, k), -0.01, None).to(v.dtype) @ v

    rewritten = compiled(attend, dynamic=True, kernel="scan", compiler="aot_eager")
    for stance, n, m in (("default", 70, 90), ("fail_on_recompile", 150, 301)):
        with torch.compiler.set_stance(stance):
            check(attend, *(x.to(TRITON_DEVICE).half() for x in qkv(n, m, heads=1)), rewritten=rewritten)
    assert kernel_calls.call_count == 8


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_queries_that_cancel_the_state(dtype, kernel_calls):
    args = scans.with_a_large_state(1024, dtype, TRITON_DEVICE)
    check_fused(lambda q, k, v: (q @ k.mT / 32).tril() @ v, *args, kernel="scan")
    assert kernel_calls.call_count == 4
