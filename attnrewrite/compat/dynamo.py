"""Dynamo's backends, guards and caches, and what code can ask of it while it is traced."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable
from types import ModuleType
from typing import Any, TypeVar, cast

import torch
from torch import fx
from torch._dynamo.backends import registry

F = TypeVar("F", bound=Callable[..., Any])
lookup_backend = registry.lookup_backend
OURS = "a call of attnrewrite"  # the reason with which our own functions are disabled


def outside_graphs(fn: F) -> F:
    """`torch.compiler.disable`, with a graph break that the report can tell from the user's own."""
    return cast(F, torch.compiler.disable(fn, reason=OURS))


def register_backend(name: str, backend: Callable[..., Any]) -> None:
    """Does nothing if the name is taken, as it is by the entry point of an installed package."""
    if name not in registry.list_backends(exclude_tags=()):
        registry.register_backend(backend, name=name)


def without_recompile_limit() -> contextlib.AbstractContextManager[Any]:
    return torch._dynamo.config.patch(recompile_limit=2**16, accumulated_recompile_limit=2**16)


def is_compiling_a_frame() -> bool:
    return torch._guards.CompileContext.current_compile_id() is not None


def _earlier_compilations() -> int:
    return getattr(torch._guards.CompileContext.current_compile_id(), "frame_compile_id", None) or 0


def is_recompiling() -> bool:
    """Whether Dynamo has compiled the current frame before, for other inputs."""
    return _earlier_compilations() > 0


def has_recompiled_often() -> bool:
    """Whether the current frame has used half of the compilations that Dynamo allows it, or four."""
    return _earlier_compilations() >= max(1, min(4, torch._dynamo.config.recompile_limit // 2))


def is_near_recompile_limit() -> bool:
    return _earlier_compilations() >= max(1, torch._dynamo.config.recompile_limit - 2)


def after_compiling(callback: Callable[[Any], None]) -> None:
    """Has it called whenever Dynamo has finished a frame."""
    if callback not in torch._dynamo.callback_handler.end_callbacks:
        torch._dynamo.callback_handler.register_end_callback(callback)


def stored_tensor(node: fx.Node) -> torch.Tensor | None:
    """The real value of a graph input that outlives the call: of a module, a global or a closure. No parameter."""
    argument = node.meta.get("grapharg")
    if argument is None or argument.source is None or type(argument.example) is not torch.Tensor:
        return None
    root = argument.source
    while hasattr(root, "base"):
        root = root.base
    in_module = "NN_MODULE" in argument.source.guard_source.name
    outlives = type(root).__name__ == "GlobalSource" or getattr(root, "is_derefed_cell_contents", False)
    return argument.example if in_module or (outlives and not getattr(root, "is_input", False)) else None


def add_guard(node: fx.Node, holds: Callable[[Any], bool], complaint: str) -> None:
    """Makes Dynamo compile anew when the value of a graph input fails a test."""

    def attnrewrite_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{complaint}: {guard.name}"], None)

    torch._dynamo.guards.install_guard(node.meta["grapharg"].source.make_guard(attnrewrite_guard))


def add_global_guard(holds: Callable[[], bool], complaint: str) -> None:
    def attnrewrite_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [complaint], None)

    if torch._guards.TracingContext.try_get():
        torch._dynamo.guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(attnrewrite_guard))


def recompile_for_forward_ad() -> None:
    """Makes Dynamo compile anew when a call comes inside a `dual_level`, and this one did not, or the reverse."""
    if torch._guards.TracingContext.try_get():
        guards = torch._dynamo.guards
        guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(guards.GuardBuilder.DUAL_LEVEL))


def recompile_unless_none(module: ModuleType, name: str) -> None:
    """Makes Dynamo compile the frame in progress anew once this global of the module is no longer None."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tracer and not tracer.export:
        source = torch._dynamo.source.AttrSource(tracer.import_source(module.__name__), name)
        tracer.output.guards.add(source.make_guard(torch._dynamo.guards.GuardBuilder.CONSTANT_MATCH))


def add_to_cache_key(text: str) -> None:
    """Adds a line with this text to the graph that Dynamo traces, as AOTAutograd's cache key is the graph's code."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tracer and not tracer.export and not tracer.output.should_exit:
        tracer.output.create_node("call_function", operator.concat, ("attnrewrite ", text), {})


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """Whether the trace in progress allows graph breaks, which `fullgraph=True` and export do not."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


def eager_unless_inlined(fn: F) -> F:
    """Decorates a function that Dynamo may trace as part of its caller, but must never compile on its own."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        fn.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    )
    return fn
