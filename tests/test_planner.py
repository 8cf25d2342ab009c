"""Choices for a GPU, made without one: only torch's own checks of the hardware are mocked."""

import pytest
import torch

from attnrewrite.kernels import Target, sdpa_cuda
from attnrewrite.options import Options
from attnrewrite.planner import plan
from attnrewrite.spec import AttentionSpec, Operands
from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import KEY, QUERY, SCORE, const, load

HOPPER, AMPERE = Target("cuda", (9, 0)), Target("cuda", (8, 0))
SCALED = al.mul(SCORE, const(0.125))
DENSE, CAUSAL = AttentionSpec(SCALED), AttentionSpec(SCALED, al.le(KEY, QUERY))
WINDOW = AttentionSpec(SCALED, al.and_(al.le(KEY, QUERY), al.le(QUERY, al.add(KEY, const(63)))))
BIASED = AttentionSpec(al.add(SCALED, load(0, "float", (QUERY, KEY))))


@pytest.fixture(autouse=True)
def hardware(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.is_interpreted", lambda: False)
    for name in ("cudnn", "flash", "efficient"):
        half_only = name != "efficient"
        check = f"can_use_{name}_attention"
        monkeypatch.setattr(sdpa_cuda.cuda, check, lambda p, half=half_only: not half or p.query.dtype != torch.float32)


def operands(dim=64, length=1024, dtype=torch.bfloat16, train=False, batch=2):
    q, k, v = (torch.empty(batch, 8, length, dim, dtype=dtype, device="meta", requires_grad=train) for _ in range(3))
    return Operands(q, k, v, None, [torch.empty(length, length, device="meta", requires_grad=train)], [])


@pytest.mark.parametrize(
    ("spec", "shape", "target", "kernel", "reason"),
    [
        (DENSE, {}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"train": True}, HOPPER, "sdpa", "cuDNN"),
        (CAUSAL, {"train": True, "length": 192}, HOPPER, "sdpa", "flash"),
        (CAUSAL, {}, AMPERE, "sdpa", "flash"),
        (CAUSAL, {"dim": 20}, HOPPER, "triton", "the band"),
        (CAUSAL, {"train": True, "length": 4160}, HOPPER, "triton", "the band"),
        (DENSE, {"length": 49}, HOPPER, "sdpa", "cuDNN"),
        (DENSE, {"length": 49, "batch": 1024}, HOPPER, "triton", "generated"),
        (DENSE, {"dtype": torch.float32}, HOPPER, "triton", "generated"),
        (DENSE, {"dtype": torch.float32, "dim": 256}, HOPPER, "sdpa", "efficient"),
        (DENSE, {"dtype": torch.float32, "dim": 512, "train": True}, HOPPER, None, "less precise"),
        (CAUSAL, {}, Target("cuda", (9, 0), checkpointed=True), "triton", "the band"),
        (WINDOW, {}, HOPPER, "triton", "the band"),
        (BIASED, {}, AMPERE, "triton", "tile map"),
        (
            BIASED,
            {"train": True, "length": 16384},
            Target("cuda", (9, 0), deterministic=True),
            "tiled",
            "block of rows",
        ),
        (WINDOW, {"dtype": torch.float32, "dim": 256}, HOPPER, None, "slower than eager"),
        (WINDOW, {"dim": 512}, HOPPER, None, "head sizes of up to 256"),
        (WINDOW, {}, Target("cuda", (7, 5)), None, "compute capability 8.0"),
        (WINDOW, {}, Target("cpu"), "tiled", "band"),
        (DENSE, {}, Target("mps"), None, "on mps"),
    ],
)
def test_choice(spec, shape, target, kernel, reason):
    chosen = plan(spec, operands(**shape), target, Options())
    assert (chosen.provider and chosen.provider.name) == kernel
    assert reason in chosen.reason


@pytest.mark.parametrize("backend", sdpa_cuda.STRENGTHS)
def test_the_gpu_operators_take_our_arguments_and_differentiate(backend):
    values = operands(train=True)
    out = sdpa_cuda.call(backend, values, 0.125, True, 0.0)
    assert [x.shape for x in (out, *torch.autograd.grad(out.sum(), values[:3]))] == [values.q.shape] * 4
