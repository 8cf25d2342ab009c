"""Lets Dynamo trace past `print`, `warnings.warn` and logging calls, which are then made right after the graph.

Dynamo's own `reorderable_logging_functions` drops keyword arguments, shows tensors as they are at the graph's end, and
takes no method of a logger. So we use only its list of calls to make, and fill that ourselves.
"""

from __future__ import annotations

import contextlib
import logging
import sys
import types
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch._dynamo import variables
from torch._dynamo.exc import Unsupported
from torch._dynamo.variables.misc import DebuggingVariable, LoggingLoggerVariable, StringFormatVariable

LEVELS = ("debug", "info", "warning", "error", "critical", "log")
FUNCTIONS = {print, warnings.warn, *(getattr(logging, name) for name in LEVELS)}
KEYWORDS = {"sep", "end", "flush", "message", "category"}  # others, such as `stacklevel`, look at the call's context


@contextlib.contextmanager
def deferring_messages() -> Iterator[None]:
    """A call that cannot be deferred breaks the graph as before."""
    of_the_user = torch._dynamo.config.reorderable_logging_functions
    usual_function, usual_method = DebuggingVariable.call_function, LoggingLoggerVariable.call_method

    def call_function(self: Any, tracer: Any, args: Any, kwargs: Any) -> Any:
        if self.value in of_the_user:
            return usual_function(self, tracer, args, kwargs)
        if self.value is warnings.warn and (len(args) > 2 or _may_be_caught(tracer)):
            return variables.SkipFunctionVariable(self.value).call_function(tracer, args, kwargs)
        return _defer(tracer, self, "__call__", args, kwargs)

    def call_method(self: Any, tracer: Any, name: str, args: Any, kwargs: Any) -> Any:
        try:
            return usual_method(self, tracer, name, args, kwargs)  # which passes over those that the user ignores
        except Unsupported as refusal:
            if name not in LEVELS:
                raise
            refusal.remove_from_stats()
        return _defer(tracer, self, name, args, kwargs)

    with (
        torch._dynamo.config.patch(reorderable_logging_functions={*of_the_user, *FUNCTIONS}),
        mock.patch.object(DebuggingVariable, "call_function", call_function),
        mock.patch.object(LoggingLoggerVariable, "call_method", call_method),
    ):
        yield


def _may_be_caught(tracer: Any) -> bool:
    """Whether the call is inside a `try` or `with`, as a filter can make a warning raise."""
    return bool(tracer and (tracer.current_instruction.exn_tab_entry or _may_be_caught(tracer.parent)))


def _has_changed_sys(tracer: Any) -> bool:
    """As by redirecting `sys.stdout`, which may be undone before the graph ends."""
    return any(getattr(x, "value", None) is sys for x in tracer.output.side_effects.store_attr_mutations)


def _defer(tracer: Any, callee: Any, method: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    at_top_level = tracer.output.is_root_tracer() and not torch._dynamo.config.nested_graph_breaks
    if not (callee.source and at_top_level and KEYWORDS.issuperset(kwargs)) or _has_changed_sys(tracer):
        raise Unsupported("a message that cannot be emitted later")
    values = [_as_it_is_now(tracer, x) for x in (*kwargs.values(), *args)]
    emit = _Function(_emitter(tracer, method, tuple(kwargs)))
    tracer.output.root_tx.debug_locals.append((emit, [callee, *values]))
    return variables.ConstantVariable.create(None)


def _as_it_is_now(tracer: Any, value: Any) -> Any:
    """An argument that later code cannot change."""
    value = value.realize()
    if type(value) is variables.TensorVariable:
        return value.call_method(tracer, "clone", [], {})
    if isinstance(value, StringFormatVariable):
        args = [_as_it_is_now(tracer, x) for x in value.sym_args]
        kwargs = {name: _as_it_is_now(tracer, x) for name, x in value.sym_kwargs.items()}
        return StringFormatVariable(value.format_string, args, kwargs)
    if type(value) in (variables.TupleVariable, variables.lists.SizeVariable):
        return type(value)([_as_it_is_now(tracer, x) for x in value.items])
    is_a_class = value.is_python_constant() and isinstance(value.as_python_constant(), type)
    if is_a_class or isinstance(value, variables.ConstantVariable | variables.SymNodeVariable):
        return value
    raise Unsupported("a message about an object that may change")


def _emitter(tracer: Any, method: str, names: tuple[str, ...]) -> Callable[..., None]:
    """It poses as the line that is being traced, which log records and warnings name."""
    count, caller = len(names), tracer.f_code
    emit = lambda f, *xs: getattr(f, method)(*xs[count:], **{x: xs[names.index(x)] for x in names})  # noqa: E731
    code = emit.__code__.replace(co_filename=caller.co_filename, co_name=caller.co_name, co_firstlineno=tracer.lineno)
    return torch._dynamo.disable(types.FunctionType(code, tracer.f_globals, closure=emit.__closure__))


class _Function(variables.VariableTracker):
    """One that the compiled frame loads from its globals."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__()
        self.function = function

    def reconstruct(self, codegen: Any) -> None:
        name = codegen.tx.output.install_global_by_id("__attnrewrite_message", self.function)
        codegen.append_output(codegen.create_load_global(name, add=True))
