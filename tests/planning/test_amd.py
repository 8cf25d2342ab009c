"""Which of AMD's GPUs get our Triton kernels."""

import pytest
import torch

from attnrewrite.kernels import TRITON, Offer, Rank, Target
from tests.planning.test_planner import CAUSAL, operands


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.is_interpreted", lambda: False)


def rank_on(architecture, **shape):
    verdict = TRITON.assess(CAUSAL, operands(**shape), Target("cuda", amd=architecture))
    return verdict.rank if isinstance(verdict, Offer) else None


@pytest.mark.parametrize(
    ("architecture", "length", "rank"),
    [
        ("gfx942", 1024, Rank.TAILORED),
        ("gfx90a", 1024, Rank.TAILORED),
        ("gfx1100", 1024, Rank.NO_GAIN),
        ("gfx1201", 2**15, Rank.FALLBACK),
        ("gfx1030", 2**15, None),
        ("gfx906", 1024, None),
    ],
)
def test_by_architecture(architecture, length, rank):
    assert rank_on(architecture, length=length) == rank


def test_tf32_does_not_speak_for_wide_float32_heads(monkeypatch):
    monkeypatch.setattr("attnrewrite.kernels.triton.provider.uses_tf32", lambda: True)
    assert rank_on("gfx942", dim=256, dtype=torch.float32) is Rank.NO_GAIN
