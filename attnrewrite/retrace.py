"""Mends a graph break at a boolean index in the midst of an attention. All that depends on Dynamo's restarts is here.

Dynamo traces the frame again, capturing shapes that depend on data as `fullgraph=True` would. If that brings no further
attention to be rewritten, it traces a third time, as it did at first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext

from .patterns import ends_amid_attention
from .report import Site

_capturing = contextlib.ExitStack()  # Dynamo compiles under a lock
_to_beat: WeakKeyDictionary[CompileContext, int] = WeakKeyDictionary()  # rewritten sites, for each retraced frame


def retrace_if_it_helps(graph: fx.GraphModule, sites: Sequence[Site]) -> None:
    frame, rewritten = CompileContext.try_get(), sum(site.rewritten for site in sites)
    if frame is None:
        return
    if frame in _to_beat:
        if rewritten <= _to_beat[frame]:
            _to_beat[frame] = -1  # so that the third trace stands
            _capturing.close()
            _restart()
    elif _broke_at_boolean_index(graph) and ends_amid_attention(graph.graph):
        _to_beat[frame] = rewritten
        if _stop_capturing not in torch._dynamo.callback_handler.end_callbacks:
            torch._dynamo.callback_handler.register_end_callback(_stop_capturing)
        _capturing.enter_context(torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True))
        _restart()


def _broke_at_boolean_index(graph: fx.GraphModule) -> bool:
    reason = getattr(getattr(graph, "compile_subgraph_reason", None), "reason", "")
    return "aten.nonzero" in reason and not torch._dynamo.config.capture_dynamic_output_shape_ops


def _stop_capturing(_: object) -> None:
    _capturing.close()


def _restart() -> NoReturn:
    InstructionTranslator.current_tx().speculation_log.clear()  # which would lead to the same break
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for
