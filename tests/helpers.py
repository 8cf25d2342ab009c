"""Runs a function eagerly and rewritten, and holds the two to the numerical contract."""

import contextlib
import importlib.util
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves

import attnrewrite
from attnrewrite.functional import shortcuts
from attnrewrite.kernels.triton import choosing, csr, derivatives, redo, scan
from attnrewrite.kernels.triton.launch import KernelDraft
from attnrewrite.kernels.triton.skipping import tile_map
from attnrewrite.planning.eight_bits import judging
from attnrewrite.runtime import bindings
from attnrewrite.runtime.derivatives import running
from attnrewrite.runtime.first_run import trials

INF = float("inf")
FLOORS = {torch.float32: 2e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}
TRITON_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def qkv(n=24, m=None, dim=16, heads=4, kv_heads=None, value_dim=None, batch=2):
    kv = (batch, kv_heads or heads, m or n)
    return torch.randn(batch, heads, n, dim), torch.randn(*kv, dim), torch.randn(*kv, value_dim or dim)


def scores(q, k):
    return q @ k.mT * 0.25


def grid(q, k):
    return torch.arange(q.size(-2), device=q.device)[:, None], torch.arange(k.size(-2), device=q.device)


def padding(lengths, n):
    return torch.arange(n) < torch.tensor(lengths).view(-1, 1, 1, 1)


@contextlib.contextmanager
def threads(count):
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def compiled(fn, dynamic=None, fullgraph=False, **options):
    options = {"compiler": "eager", "strict": True, "force": True} | options
    return torch.compile(fn, backend="attnrewrite", dynamic=dynamic, fullgraph=fullgraph, options=options)


def probe(x):
    """A gradient for this output."""
    return torch.arange(x.numel(), device=x.device).cos().view(x.shape).half().to(x.dtype)


def results(fn, args, train, dtype=None):
    """The outputs, then the gradients of the float inputs. Works on copies, with their strides."""

    def copy(x):
        if not torch.is_tensor(x):
            return x
        x = x.detach().to(dtype if dtype and x.is_floating_point() else x.dtype, copy=True)
        return x.requires_grad_(train and x.is_floating_point())

    args = [copy(x) for x in args]
    outputs = tree_leaves(fn(*args))
    leaves = [x for x in args if torch.is_tensor(x) and x.requires_grad]
    tracked = [x for x in outputs if x.requires_grad]
    if not tracked:
        return outputs
    probes = list(map(probe, tracked))
    return [x.detach() for x in outputs] + list(torch.autograd.grad(tracked, leaves, probes, materialize_grads=True))


def assert_within_contract(got, eager, wide):
    for n, (ours, theirs, exact) in enumerate(zip(got, eager, wide, strict=True)):
        assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
        finite = theirs.isfinite() & exact.isfinite()
        error, own_error = ((x.double() - exact.double())[finite].norm().item() for x in (ours, theirs))
        size = max(exact[finite].double().norm().item(), 0.05 * finite.sum().item() ** 0.5)
        floor = FLOORS.get(theirs.dtype, 1e-12) * size
        assert error <= 2 * own_error + floor, (
            f"result {n} is off by {error:.3g}, eager by {own_error:.3g}, of {size:.3g}"
        )


def check(fn, *args, train=True, rewritten=None, wide=True, **options):
    """Returns the report's sites. Without `wide`, for code that names its dtypes, eager itself is the reference."""
    with attnrewrite.record() as report:
        got = results(rewritten or compiled(fn, **options), args, train)
    half = any(torch.is_tensor(x) and x.dtype in (torch.float16, torch.bfloat16) for x in args)
    eager = results(fn, args, train)
    exact = results(fn, args, train, torch.float32 if half else torch.float64) if wide else eager
    assert_within_contract(got, eager, exact)
    return report.sites


def check_fused(fn, *args, count=1, **options):
    sites = check(fn, *args, **options)
    assert [site.rewritten for site in sites] == [True] * count, [site.reason for site in sites]
    return sites[0]


def check_left_alone(fn, *args, because, **options):
    sites = check(fn, *args, **options)
    assert sites and not any(site.rewritten for site in sites)
    assert because in sites[0].reason, sites[0].reason


def forget_plans():
    for cached in (bindings.bind, tile_map.mapper_of, csr._plans, redo._plans, scan.plans, shortcuts._plans):
        cached.cache_clear()
    for cached in (derivatives._plans, running._failed, judging._plans_of):
        cached.cache_clear()
    judging._judges.clear()
    trials.forget()


def refusing(monkeypatch, which, error):
    """Makes those launches fail to build for which `which` holds."""

    def compile_or_fail(self, launch):
        if which(launch):
            raise error
        return compile_kernel(self, launch)

    compile_kernel = KernelDraft.compile
    monkeypatch.setattr(KernelDraft, "compile", compile_or_fail)


@contextlib.contextmanager
def noting_passes():
    """The problem, the choice and the launch of each pass in the plans that are made meanwhile."""

    def spy(self, *arguments):
        made, attempts = plan(self, *arguments)
        passes.extend(attempts)
        return made, attempts

    passes, plan = [], choosing.PlanMaker.plan
    with mock.patch.object(choosing.PlanMaker, "plan", spy):
        yield passes


@contextlib.contextmanager
def planting(which, spoil):
    """Makes the launch plans of one kind wrong, if they are made meanwhile: `spoil` edits their results."""

    def plan(draft, results):
        def wrong(*arguments):
            if (found := right(*arguments)) is not None:
                spoil({"scan": arguments[1], "tangent": arguments[-1]}.get(which, found))
            return found

        right, count = make(draft, results), len(draft.arguments)
        return (
            wrong if count == {"forward": 8, "backward": 13, "shortcut": 7, "scan": 6, "tangent": 6}[which] else right
        )

    make = KernelDraft.plan
    with mock.patch.object(KernelDraft, "plan", plan):
        yield
