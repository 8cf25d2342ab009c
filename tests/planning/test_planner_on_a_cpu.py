import pytest
import torch

import attnrewrite
from attnrewrite.kernels import Target
from attnrewrite.kernels.common import processor
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from tests.helpers import check, check_left_alone, compiled, padding, qkv
from tests.kernels.cases import masked_by
from tests.planning.test_planner import BIASED, CAUSAL, DENSE, WINDOW, operands

AMD, INTEL = ({"cpu_name": "AMD EPYC"}, "AVX2"), ({"cpu_name": "Intel Xeon", "amx_tile": True}, "AVX512")
ARM = {"cpu_name": "Apple M2"}, "DEFAULT"
SINGLE = {"dtype": torch.float32}


@pytest.fixture
def choose(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.cpp.run.core", lambda: None)

    def choose(machine, spec, shape, original="matrix", **options):
        monkeypatch.setattr(processor, "_capabilities", lambda: machine[0])
        monkeypatch.setattr(torch.backends.cpu, "get_cpu_capability", lambda: machine[1])
        return plan(spec, operands(**shape), Target("cpu"), Options(**options), original)

    return choose


@pytest.mark.parametrize(
    ("machine", "spec", "shape", "kernel"),
    [
        (AMD, DENSE, SINGLE, "cpp"),
        (AMD, DENSE, {"train": True}, "cpp"),
        (AMD, CAUSAL, {"length": 128}, "cpp"),
        (AMD, DENSE, {"length": 128}, "cpp"),
        (AMD, DENSE, {"length": 64}, "sdpa"),
        (AMD, DENSE, {"length": 64, "dim": 256, "train": True}, "cpp"),
        (AMD, CAUSAL, {"length": 16}, "sdpa"),
        (AMD, CAUSAL, {"length": 16, "train": True}, None),
        (AMD, CAUSAL, {"train": True}, "cpp"),
        (AMD, BIASED, {"length": 128}, "cpp"),
        (AMD, BIASED, {"length": 16}, None),
        (INTEL, DENSE, SINGLE, "sdpa"),
        (INTEL, CAUSAL, SINGLE, "cpp"),
        (INTEL, CAUSAL, {}, "sdpa"),
        (INTEL, BIASED, {}, "sdpa"),
        (INTEL, WINDOW, {}, "cpp"),
        (ARM, CAUSAL, SINGLE, "sdpa"),
        (ARM, WINDOW, SINGLE, "cpp"),
        (ARM, BIASED, {"learned": True}, "cpp"),
    ],
)
def test_choice(machine, spec, shape, kernel, choose):
    assert choose(machine, spec, shape).kernel == kernel


@pytest.mark.parametrize(("kv_heads", "rewritten"), [(8, False), (2, True)])
def test_one_query_for_each_key_head_is_left_alone(kv_heads, rewritten):
    def step(q, k, v, keep):
        return masked_by(lambda i, j: keep)(q, *(x.repeat_interleave(8 // kv_heads, 1) for x in (k, v)))

    args = *qkv(1, 8192, heads=8, kv_heads=kv_heads), padding([8192, 99], 8192)
    (site,) = check(step, *args, train=False, force=False)
    assert site.rewritten == rewritten and ("one query for each key head" in site.reason) != rewritten


@pytest.mark.parametrize(
    ("shape", "options", "kernel"),
    [
        ({"batch": 8}, {}, None),
        ({"batch": 8}, {"force": True}, "cpp"),
        ({"batch": 8, "train": False}, {}, "cpp"),
        ({"batch": 8, "dim": 128}, {}, "cpp"),
        ({"batch": 64}, {}, "cpp"),
    ],
)
def test_short_rows_of_narrow_heads_need_more_scores_in_training(shape, options, kernel, choose):
    assert choose(AMD, CAUSAL, {"length": 64, "dim": 64, "train": True} | shape, **options).kernel == kernel


def test_without_cpp(choose):
    assert [choose(AMD, spec, {}, exclude=("cpp",)).kernel for spec in (CAUSAL, WINDOW)] == ["sdpa", "tiled"]


def test_an_sdpa_call_stays_where_it_multiplies_faster(choose):
    assert [choose(machine, BIASED, {}, "sdpa").kernel for machine in (AMD, INTEL)] == ["cpp", None]


@pytest.mark.parametrize("axis", [0, 2])
def test_a_tiny_site_is_left_alone_unless_it_may_grow(axis):
    fn = masked_by(lambda i, j: (i - j).abs() < 5)
    check_left_alone(
        fn, *qkv(), because="no gain expected (sdpa: 4,608 scores take less time than the call", force=False
    )
    torch._dynamo.reset()
    for x in (args := qkv()):
        torch._dynamo.mark_dynamic(x, axis)
    with attnrewrite.record() as report:
        compiled(fn, force=False)(*args)
    assert report.sites[0].kernel == "cpp"
