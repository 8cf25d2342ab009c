"""Computes another kernel's gradients again, if a flag on the device says so. The host never waits to see it."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from torch import Tensor

from ...runtime.calls import Gradients, Inputs, Route, Upstream
from ...runtime.plans import Buffer, LaunchPlans
from ...spec import AttentionSpec, Operands
from .choosing import Chooser, PlanMaker
from .passes import Passes
from .provider import TRITON


def redo_gradients(spec: AttentionSpec, operands: Operands, flag: Tensor, grad: Tensor, into: Gradients) -> None:
    _plans(spec)(*operands, TRITON.summarise(spec, operands), None, flag, grad, into[:3])


@lru_cache(maxsize=1024)
def _plans(spec: AttentionSpec) -> LaunchPlans:
    return LaunchPlans(PlanMaker(Route(spec, TRITON.key), _describe))


def _describe(chooser: Chooser, *arguments: Any) -> list[Buffer]:
    *given, flag, grad, (dq, dk, dv) = arguments
    passes = Passes(chooser, Inputs(*given))
    passes.only_if = flag
    passes.backward(Upstream(None, TRITON.new_statistics(dq), grad, None, []), Gradients(dq, dk, dv, None, {}))
    return []
