"""Why Dynamo ended a graph, and how a backend makes it trace the frame again."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import fx
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._guards import CompileContext, TracingContext

from .dynamo import OURS, after_compiling
from .messages import deferring_messages

current_frame = CompileContext.try_get  # the same object in each trace of a frame; None outside Dynamo
Mend = Callable[[], contextlib.AbstractContextManager[Any]]  # under which a trace goes on past some graph break
_mending = contextlib.ExitStack()  # Dynamo compiles under a lock


class GraphEnds(NamedTuple):
    """How a graph from Dynamo begins and ends."""

    follows_a_break: bool
    ends_in_a_break: bool
    is_ddp_bucket: bool  # DDP cut it out of a larger graph
    mend: Mend | None  # for the break at its end
    cause: str | None  # such as "model.py:12 (Unsupported call)"
    source: str | None  # `file:line` of that break
    calls_disabled_code: bool  # there, other than ours
    meets_a_sparse_tensor: bool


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
        mend=_mend_for(reason),
        cause=f"{stack[-1].filename}:{stack[-1].lineno} ({''.join(reason.splitlines()[:1])})" if stack else None,
        source=f"{stack[-1].filename}:{stack[-1].lineno}" if stack else None,
        calls_disabled_code="`torch.compiler.disable()`d" in reason and f"(reason: {OURS})" not in reason,
        meets_a_sparse_tensor="sparse tensor" in reason.partition("\n")[0].lower(),
    )


def _mend_for(reason: str) -> Mend | None:
    if "aten.nonzero" in reason and not torch._dynamo.config.capture_dynamic_output_shape_ops:
        return lambda: torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True)
    return deferring_messages if re.search(r"`print`|`_warnings\.warn|logging\.Logger|LoggingLogger", reason) else None


def count_equalities() -> int:
    """How many guards of the current trace fix a symbolic number, or tie it to another."""
    tracing = TracingContext.try_get()
    env = tracing and tracing.fake_mode and tracing.fake_mode.shape_env
    return sum(x.expr.is_Equality for x in env.guards) if env else 0


def retrace(mend: Mend | None = None) -> NoReturn:
    """Drops this graph with its guards, and has Dynamo trace the frame again."""
    _mending.close()
    if mend:
        after_compiling(_stop_mending)
        _mending.enter_context(mend())
    InstructionTranslator.current_tx().speculation_log.clear()  # which would lead to the same break
    raise torch._dynamo.exc.TensorifyScalarRestartAnalysis  # the one restart that a backend may ask for


def _stop_mending(_: object) -> None:
    _mending.close()
