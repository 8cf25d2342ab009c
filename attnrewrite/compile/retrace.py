"""Graph breaks in the midst of an attention. All that depends on Dynamo's breaks and restarts is here.

One at a boolean index is mended: Dynamo traces the frame again, capturing shapes that depend on data as
`fullgraph=True` would. If that brings no further attention to be rewritten, it traces a third time, as it did at first.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import NoReturn
from weakref import WeakKeyDictionary

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from ..capture import calls
from ..patterns import ends_amid_attention, find_splits
from ..report import Site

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


def split_attentions(graph: fx.GraphModule) -> list[str]:
    """Warnings for the report."""
    cause, tracing = getattr(graph, "compile_subgraph_reason", None), TracingContext.try_get()
    resumed = bool(tracing) and any(x.co_name.startswith("torch_dynamo_resume_in") for x in tracing.traced_code)  # type: ignore[union-attr]
    bucket, warnings = "DDPOptimizer" in getattr(cause, "reason", ""), []
    for node, at_the_end in find_splits(graph.graph, bool(cause and cause.graph_break), resumed or bucket):
        where = "ahead of it"
        advice = "move what causes it out from between the two products; fullgraph=True names the cause"
        if bucket:
            where, advice = "where DDP starts a bucket", "torch._dynamo.config.optimize_ddp = False avoids that"
        elif at_the_end and cause and cause.user_stack:
            where = f"at {cause.user_stack[-1].filename}:{cause.user_stack[-1].lineno} ({cause.reason.splitlines()[0]})"
        warnings.append(f"the attention at {calls.source_line(node)} is split by a graph break {where}; {advice}")
    return list(dict.fromkeys(warnings))


def is_recompiling() -> bool:
    return bool(getattr(CompileContext.current_compile_id(), "frame_compile_id", 0))


def _broke_at_boolean_index(graph: fx.GraphModule) -> bool:
    reason = getattr(getattr(graph, "compile_subgraph_reason", None), "reason", "")
    return "aten.nonzero" in reason and not torch._dynamo.config.capture_dynamic_output_shape_ops


def _stop_capturing(_: object) -> None:
    _capturing.close()


def _restart() -> NoReturn:
    InstructionTranslator.current_tx().speculation_log.clear()  # which would lead to the same break
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for
