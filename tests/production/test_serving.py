"""CUDA graphs, streams, devices and threads."""

import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters
from torch.fx.experimental.proxy_tensor import get_proxy_mode, make_fx

import attnrewrite
from attnrewrite import functional
from attnrewrite.compat import fakes
from attnrewrite.functional import packing
from attnrewrite.kernels.common import reach
from attnrewrite.planning import dispatch
from attnrewrite.runtime import constant_cache
from attnrewrite.spec import algebra
from tests.helpers import compiled, forget_plans, needs_triton, results
from tests.kernels import test_dropout
from tests.production.programs import DEVICES, MASKED, OURS, assert_right, inputs, python

MODES = pytest.mark.parametrize("train", [False, True], ids=["infer", "train"])
PATIENCE = 60  # seconds, after which a test that would hang fails


def direct(q, k, v, ids):
    """`MASKED["documents"]` as a direct call."""
    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    out = functional.attention(q, k, v, causal=True, mask_mod=lambda b, h, i, j: ids[b, i] == ids[b, j], scale=0.25)
    return out.transpose(1, 2)


def served(name, device):
    """A function under test, and the name of its mask."""
    if name == "direct":
        return direct, "documents"
    mask, kernel = ("documents", name) if name == "tiled" else (name, OURS[device])
    return compiled(MASKED[mask], kernel=kernel, compiler="inductor"), mask


def captured(step):
    """A CUDA graph of the step, and the tensors that its replays fill."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        return graph, step()


def at_once(*jobs):
    start, interval = threading.Barrier(len(jobs), timeout=PATIENCE), sys.getswitchinterval()

    def run(job):
        start.wait()
        return job()

    sys.setswitchinterval(1e-4)
    try:
        with ThreadPoolExecutor(len(jobs)) as pool:
            return list(pool.map(run, jobs))
    finally:
        sys.setswitchinterval(interval)


@MODES
@pytest.mark.parametrize(
    ("mask", "device"), [("documents", "cpu"), *(pytest.param(x, "cuda", marks=pytest.mark.gpu) for x in MASKED)]
)
def test_reduce_overhead_follows_the_mask(mask, device, train, monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", OURS[device])
    counters.clear()
    rewritten = torch.compile(MASKED[mask], backend="attnrewrite", mode="reduce-overhead")
    with attnrewrite.record() as report:
        for step in range(5):
            args = inputs(mask, device)
            torch.compiler.cudagraph_mark_step_begin()
            with torch.autograd.profiler.profile(enabled=step == 4) as profile:
                got = [x.clone() for x in results(rewritten, args, train)]
            assert_right(got, MASKED[mask], args, train)
    assert [site.kernel for site in report.sites] == [OURS[device]]
    ran_on_the_host = {x.name for x in profile.function_events if x.name.startswith("attnrewrite::")}
    if device == "cuda":
        assert not ran_on_the_host and not counters["inductor"]["cudagraph_skips"]
    else:
        assert len(ran_on_the_host - {"attnrewrite::snapshot"}) == 1 + train


@pytest.mark.gpu
@MODES
@pytest.mark.parametrize("name", [*MASKED, "direct", "tiled"])
def test_a_captured_graph_follows_the_mask(name, train):
    fn, mask = served(name, "cuda")
    static = inputs(mask, "cuda")
    graph, got = captured(partial(results, fn, static, train))
    for _ in range(3):
        for x, new in zip(static, inputs(mask, "cuda"), strict=True):
            x.copy_(new)
        graph.replay()
        assert_right(got, MASKED[mask], static, train)


def test_tiled_reads_no_mask_on_the_host_during_a_capture(monkeypatch):
    monkeypatch.setattr(reach, "is_capturing", lambda device: True)
    fn, args = compiled(MASKED["documents"], kernel="tiled"), inputs("documents", "cpu")
    results(fn, args, True)
    with mock.patch.object(torch.Tensor, "tolist", side_effect=AssertionError):
        got = results(fn, args, True)
    assert_right(got, MASKED["documents"], args)


@pytest.mark.gpu
def test_each_replay_draws_its_own_dropout():
    args, draws = test_dropout.arguments("cuda"), []
    fn = compiled(test_dropout.attention, kernel="triton", compiler="inductor", strict=False)
    graph, got = captured(partial(results, fn, args, True))
    for _ in range(2):
        graph.replay()
        draws.append(got[0] != 0)
        assert_right(got, partial(with_draws, draws[-1]), args)
    assert not torch.equal(*draws)


def with_draws(draws, q, k, v, gate):
    return ((q @ k.mT * 0.25).softmax(-1) * gate * draws / (1 - test_dropout.RATE)) @ v


@pytest.mark.gpu
def test_a_graph_keeps_the_cached_tensors_that_it_reads(monkeypatch):
    def step():
        return functional.neighborhood_attention(q, k, v, 3, grid_shapes=[(8, 12), (10, 10)])

    def pack(*arguments):
        layout = cached(*arguments)
        used.extend(map(weakref.ref, layout.tensors))
        return layout

    cached, used = packing.pack, []
    monkeypatch.setattr(packing, "pack", pack)
    q, k, v = torch.randn(3, 196, 2, 32, device="cuda", dtype=torch.float16)
    want = step()
    graph, got = captured(step)
    cached.cache_clear()
    assert used and all(x() is not None for x in used)
    graph.replay()
    assert torch.equal(got, want)


@pytest.mark.gpu
@pytest.mark.filterwarnings("ignore:Synchronization debug mode")
@MODES
@pytest.mark.parametrize("name", [*MASKED, "direct"])
def test_only_the_first_call_waits_for_the_device(name, train):
    fn, mask = served(name, "cuda")
    results(fn, inputs(mask, "cuda"), train)
    for args in [inputs(mask, "cuda") for _ in range(3)]:
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = results(fn, args, train)
        finally:
            torch.cuda.set_sync_debug_mode("default")
        assert_right(got, MASKED[mask], args, train)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["documents", "direct"])
def test_streams_that_overlap(name):
    """Each stream copies its inputs late, so a kernel on another stream would not find them."""
    (fn, mask), streams, got = served(name, "cuda"), [torch.cuda.Stream() for _ in range(2)], []
    batches = [inputs(mask, "cuda") for _ in range(8)]
    torch.cuda.synchronize()
    for n, args in enumerate(batches):
        with torch.cuda.stream(streams[n % 2]):
            torch.cuda._sleep(20_000_000)
            got.append(results(fn, args, True))
    torch.cuda.synchronize()
    for ours, args in zip(got, batches, strict=True):
        assert_right(ours, MASKED[mask], args)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("name", ["documents", "direct"])
def test_a_gpu_other_than_the_current_one(name):
    fn, mask = served(name, "cuda")
    for gpu in (1, 1, 1, 0, 0, 0, 1):
        args = [x.to(f"cuda:{gpu}") for x in inputs(mask, "cuda")]
        assert_right(results(fn, args, True), MASKED[mask], args)
        assert torch.cuda.current_device() == 0


@DEVICES
@pytest.mark.parametrize("cold", [False, True], ids=["calling", "compiling"])
def test_threads_at_once(cold, device):
    def job(name, batches):
        with attnrewrite.record() as own:
            return [results(shared.get(name, direct), args, True) for args in batches], own

    if cold and torch.__version__ < "2.13":
        pytest.skip("this torch rejects a call of compiled code while another thread compiles, for any backend")
    masks = {"padding": "padding", "documents": "documents", "direct": "documents"}
    shared = {x: compiled(MASKED[x], kernel=OURS[device], compiler="aot_eager") for x in ("padding", "documents")}
    work = [(name, [inputs(mask, device) for _ in range(4)]) for name, mask in [*masks.items()] * 2]
    for name in ["padding"] if cold else shared:
        results(shared[name], inputs(name, device), True)
    forget_plans()
    with attnrewrite.record() as report:
        outcomes = at_once(*(partial(job, *x) for x in work))
    for (name, batches), (got, own) in zip(work, outcomes, strict=True):
        assert own.sites or name == "direct"
        for ours, args in zip(got, batches, strict=True):
            assert_right(ours, MASKED[masks[name]], args)
    assert len({site.mask for site in report.sites}) == 2 and {site.kernel for site in report.sites} == {OURS[device]}
    assert len(set(map(id, report.sites))) == len(report.sites)


def test_a_direct_call_is_not_specialised_because_another_thread_compiles(monkeypatch):
    def compiler(graph, example_inputs):
        at_once(partial(direct, *args))
        return graph

    args, plan = inputs("documents", "cpu"), mock.Mock(wraps=dispatch.plan)
    monkeypatch.setattr(dispatch, "plan", plan)
    compiled(lambda x: x + 1, compiler=compiler)(args[0])
    assert [call.args[0].hints.lengths for call in plan.call_args_list] == [None]


def test_other_threads_do_not_see_the_mode_of_our_trace():
    """A thread that prints a tensor takes away every mode that it sees, and may put them back after the trace."""
    seen = []
    traced = fakes.trace(
        lambda x: (seen.extend([*at_once(get_proxy_mode), get_proxy_mode()]), x + 1)[1], [torch.ones(2)]
    )
    assert seen[0] is None and seen[1] is not None and get_proxy_mode() is None
    assert [x.target for x in traced.graph.nodes if x.op == "call_function"] == [torch.ops.aten.add.Tensor]


def test_folding_a_number_leaves_the_mode_of_another_threads_export():
    seen, fold = [], algebra._by_torch(lambda x: (seen.append(get_proxy_mode()), x.exp())[1])
    traced = make_fx(lambda x: x * at_once(partial(fold, 0.0))[0] * fold(0.0), pre_dispatch=True)(torch.ones(2))
    assert len(seen) == 2 and None not in seen
    assert [x.args[1] for x in traced.graph.nodes if x.op == "call_function"] == [1.0, 1.0]


def test_threads_that_make_one_kept_result_get_the_same():
    both = threading.Barrier(2, timeout=PATIENCE)
    first, second = at_once(*[partial(constant_cache.made_once, both, torch.device("cpu"), lambda: [both.wait()])] * 2)
    assert first is second


LATE_THREAD = """
import threading, torch
from attnrewrite import functional
from tests.helpers import TRITON_DEVICE

def serve():
    threading.main_thread().join()
    print(list(functional.attention(*torch.ones(3, 1, 20, 2, 16, device=TRITON_DEVICE), causal=True).shape))

threading.Thread(target=serve).start()
"""


@needs_triton
def test_a_thread_that_outlives_the_main_one_can_build_kernels(monkeypatch):
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "triton")
    monkeypatch.setenv("PYTHONWARNINGS", "error:attnrewrite")
    assert python("-c", LATE_THREAD) == "[1, 20, 2, 16]\n"
