"""Python floats that Dynamo has left open, such as a scale under `dynamic=True` or a temperature that is annealed.

Kernels are fastest with the value built in, which takes a guard. Each new value then costs one of the few compilations
that Dynamo allows, so a float that keeps changing is read in each call.
"""

from __future__ import annotations

from types import CodeType
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch._dynamo.symbolic_convert import TensorifyState
from torch._guards import TracingContext

from .dynamo import after_compiling, has_recompiled_often

_last_guarded = WeakKeyDictionary[CodeType, dict[str, Any]]()  # for each frame, by the name of the symbol
_guarded_now: set[str] = set()  # Dynamo compiles under a lock


def guard_float(value: torch.SymFloat) -> float:
    _guarded_in_this_frame().update(examples := _examples(value))
    _guarded_now.update(examples)
    after_compiling(_leave_open_next_time)
    return float(value)


def keeps_changing(value: Any) -> bool:
    if not isinstance(value, torch.SymFloat) or not has_recompiled_often():
        return False
    return any(_guarded_in_this_frame().get(name) != number for name, number in _examples(value).items())


def _examples(value: torch.SymFloat) -> dict[str, Any]:
    return {x.name: value.node.shape_env.backed_var_to_val.get(x) for x in value.node.expr.free_symbols}


def _guarded_in_this_frame() -> dict[str, Any]:
    tracing = TracingContext.try_get()
    return _last_guarded.setdefault(tracing.traced_code[0], {}) if tracing and tracing.traced_code else {}


def _leave_open_next_time(_: object) -> None:
    """PyTorch would make a constant of a guarded float in all later compilations, before a backend sees it."""
    TensorifyState.force_specializations -= _guarded_now
    _guarded_now.clear()
