"""Why Dynamo ended a graph, and how a backend makes it trace the frame again."""

from __future__ import annotations

import contextlib
from typing import NamedTuple, NoReturn

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from .dynamo import after_compiling

current_frame = CompileContext.try_get  # the same object in each trace of a frame; None outside Dynamo
_capturing = contextlib.ExitStack()  # Dynamo compiles under a lock


class GraphEnds(NamedTuple):
    """How a graph from Dynamo begins and ends."""

    follows_a_break: bool
    ends_in_a_break: bool
    is_ddp_bucket: bool  # DDP cut it out of a larger graph
    ends_at_boolean_index: bool  # `x[mask]`, where `retrace(capture_shapes=True)` would go on
    cause: str | None  # such as "model.py:12 (Unsupported call)"


def ends_of(graph: fx.GraphModule) -> GraphEnds:
    """Dynamo gives its reasons only in words."""
    end, tracing = getattr(graph, "compile_subgraph_reason", None), TracingContext.try_get()
    reason, stack = getattr(end, "reason", ""), getattr(end, "user_stack", None)
    return GraphEnds(
        follows_a_break=any(
            x.co_name.startswith("torch_dynamo_resume_in") for x in (tracing.traced_code if tracing else ())
        ),
        ends_in_a_break=bool(end and end.graph_break),
        is_ddp_bucket="DDPOptimizer" in reason,
        ends_at_boolean_index="aten.nonzero" in reason and not torch._dynamo.config.capture_dynamic_output_shape_ops,
        cause=f"{stack[-1].filename}:{stack[-1].lineno} ({''.join(reason.splitlines()[:1])})" if stack else None,
    )


def retrace(capture_shapes: bool) -> NoReturn:
    """Drops this graph. With `capture_shapes`, the next trace does not break at a shape that depends on data."""
    _capturing.close()
    if capture_shapes:
        after_compiling(_stop_capturing)
        _capturing.enter_context(torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True))
    InstructionTranslator.current_tx().speculation_log.clear()  # which would lead to the same break
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for


def _stop_capturing(_: object) -> None:
    _capturing.close()
