"""Replayed calls, first with a launch that runs on the CPU."""

import ctypes
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import pytest
import torch

from attnrewrite.kernels.triton import choice, passes
from attnrewrite.runtime import replay
from tests.helpers import compiled
from tests.kernels.cases import build

LIBRARY = torch.library.Library("attnrewrite", "FRAGMENT")
LIBRARY.define("copy_for_tests(Tensor[] tensors, str how) -> Tensor[]")
ran = []


class Copy(NamedTuple):
    into: torch.Tensor
    source: torch.Tensor

    def tensors(self):
        return list(self)

    def emptied(self, stand_in):
        places, size = list(map(stand_in, self)), self.source.nbytes
        return lambda addresses: (ctypes.memmove, [*(addresses[n] for n in places), size])


def copy(tensors, how):
    ran.append(how)
    x = tensors[-1]
    launch = Copy(torch.zeros_like(x), {"computed": lambda: x * 2, "inner view": lambda: x[1:]}.get(how, lambda: x)())
    ctypes.memmove(launch.into.data_ptr(), launch.source.data_ptr(), launch.source.nbytes)
    replay.note(lambda: launch)
    return [launch.into]


replay.implement(LIBRARY, "copy_for_tests", copy, lambda *arguments: True)
OPERATOR = torch.ops.attnrewrite.copy_for_tests.default


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize(("how", "runs"), [("plain", 2), ("computed", 5), ("inner view", 5)])
def test_only_allocations_and_launches_are_replayed(how, runs, grad):
    inputs = [torch.randn(8) for _ in range(5)]
    want = [copy([x], how)[0] for x in inputs]
    ran.clear()
    with torch.set_grad_enabled(grad):
        torch.testing.assert_close([OPERATOR([x], how)[0] for x in inputs], want)
    assert len(ran) == runs


def test_other_shapes_and_aliases_are_not_taken_for_the_recorded_ones():
    x, y, longer = torch.randn(8), torch.randn(8), torch.randn(9)
    for tensors in [[x, x]] * 3 + [[x, y]] * 3 + [[y, x], [x, longer]]:
        assert torch.equal(OPERATOR(tensors, "plain")[0], tensors[-1])
    assert sum(isinstance(x, replay._Script) for x in replay.scripts.values()) == 1


def test_a_subclass_is_not_replayed():
    class Weight(torch.nn.Parameter):
        pass

    with torch.no_grad():
        for x in map(Weight, torch.randn(4, 8)):
            assert torch.equal(OPERATOR([x], "plain")[0], x)
    assert not replay.scripts


def test_a_launch_that_cannot_be_bound_runs_as_usual(monkeypatch):
    monkeypatch.setattr(Copy, "emptied", lambda self, stand_in: lambda addresses: 1 / 0)
    for x in torch.randn(4, 8):
        assert torch.equal(OPERATOR([x], "plain")[0], x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "padding_as_data", "chunks_by_formula", "learned_bias", "one_query"])
def test_replays_follow_their_inputs_on_any_stream_and_thread(name, monkeypatch):
    def step():
        leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
        got, want = ([out := f(*args), *torch.autograd.grad(out, leaves, out.detach() / 2)] for f in (rewritten, fn))
        torch.testing.assert_close(got, want, atol=0.05, rtol=0.02)

    monkeypatch.setattr(choice, "MIN_SCORES_FOR_DESCRIPTORS", 0)
    passes.prepare.cache_clear()
    fn, args = build(name, torch.float16, "cuda")
    rewritten = compiled(fn, kernel="triton", compiler="inductor")
    for stream in [torch.cuda.current_stream()] * 4 + [torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            args = [x.detach().roll(1, 0) * 0.9 if x.is_floating_point() else x.roll(1, 0) for x in args]
            step()
        torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
    assert all(isinstance(x, replay._Script) for x in replay.scripts.values())
