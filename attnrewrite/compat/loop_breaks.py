"""Tells us when a graph break in a loop makes Dynamo give up a whole function, for which it calls no backend."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import CodeType
from typing import Any

from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._dynamo.variables import TensorVariable

from .encoders import is_traced_for_us


@functools.cache
def on_a_break_in_a_loop(listener: Callable[[CodeType, list[fx.Node]], None]) -> None:
    """It gets the function, and the nodes of its local tensors. Dynamo's answer stays the same, for every backend."""
    is_in_a_loop = InstructionTranslator.maybe_has_backedge

    def maybe_has_backedge(tracer: Any) -> bool:
        if (answer := is_in_a_loop(tracer)) and is_traced_for_us(tracer.output):
            tensors = (x for x in tracer.symbolic_locals.values() if type(x) is TensorVariable)
            listener(tracer.f_code, [x.as_proxy().node for x in tensors])
        return answer

    InstructionTranslator.maybe_has_backedge = maybe_has_backedge  # type: ignore[method-assign, assignment]
