"""Computes another kernel's results again, if a flag on the device says so. The host never waits to see it."""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache
from typing import Any

from torch import Tensor

from ...runtime.calls import Gradients, Inputs, Results, Route, Upstream
from ...runtime.plans import Buffer, LaunchPlans
from ...spec import AttentionSpec, Operands
from .choosing import Chooser, PlanMaker
from .passes import Passes
from .provider import TRITON


def redo_output(spec: AttentionSpec, operands: Operands, flag: Tensor, out: Tensor) -> None:
    _plans(spec, _forward)(*operands, TRITON.summarise(spec, operands), None, flag, out)


def redo_gradients(spec: AttentionSpec, operands: Operands, flag: Tensor, grad: Tensor, into: Gradients) -> None:
    _plans(spec, _backward)(*operands, TRITON.summarise(spec, operands), None, flag, grad, into[:4])


@lru_cache(maxsize=1024)
def _plans(spec: AttentionSpec, describe: Callable[..., list[Buffer]]) -> LaunchPlans:
    return LaunchPlans(PlanMaker(Route(spec, TRITON.key), describe))


def _forward(chooser: Chooser, *arguments: Any) -> list[Buffer]:
    *given, flag, out = arguments
    passes = Passes(chooser, Inputs(*given))
    passes.only_if = flag
    passes.forward(Results(out, TRITON.new_statistics(out), None, None))
    return []


def _backward(chooser: Chooser, *arguments: Any) -> list[Buffer]:
    *given, flag, grad, (dq, dk, dv, dsink) = arguments
    passes = Passes(chooser, Inputs(*given))
    passes.only_if = flag
    passes.backward(Upstream(None, TRITON.new_statistics(dq), grad, None, []), Gradients(dq, dk, dv, dsink, {}))
    return []
