"""What the Python stack tells about code that runs outside a graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import CodeType, FrameType
from typing import Any

import torch

from .trees import tree_leaves


def _module(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__", ""))


def _frames_within_compile() -> Iterator[FrameType]:
    """From the innermost one to the nearest call of a function that `torch.compile` has returned."""

    def outwards(frame: FrameType | None) -> Iterator[FrameType]:
        while frame:
            yield frame
            frame = frame.f_back

    def is_inside(frame: FrameType) -> bool:
        return (_module(frame), frame.f_code.co_name) != ("torch._dynamo.eval_frame", "compile_wrapper")

    return takewhile(is_inside, outwards(inspect.currentframe()))


def _callers() -> Iterator[FrameType]:
    """From the user's innermost frame on. Below it, torch disables Dynamo for its own ends."""
    return dropwhile(lambda x: _module(x).partition(".")[0] in ("torch", "attnrewrite"), _frames_within_compile())


def calling_modules() -> set[str]:
    return set(map(_module, _callers()))


def is_under_disable() -> bool:
    return any(_module(x).startswith("torch._dynamo") and "disable" in x.f_code.co_qualname.lower() for x in _callers())


def untraced_autograd_function() -> str | None:
    """The name of the `autograd.Function` whose forward pass is running, if a tensor in it needs a gradient.

    `Function.apply` has no Python frame from torch 2.14 on, so this looks for the code of a `forward`.
    """
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    frames: list[Any] = [*filter(None, [tracer]), *_callers()]  # the one that Dynamo traces is not on the stack yet
    if torch.is_grad_enabled() or not any(x.f_code.co_name == "forward" for x in frames):
        return None
    names = {_place(code): kind.__name__ for kind, code in _forward_passes(torch.autograd.Function)}
    for n, frame in enumerate(frames):
        if name := names.get(_place(frame.f_code)):
            values = tree_leaves([list(x.f_locals.values()) for x in frames[: n + 1]])
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in values):
                return name
    return None


def _forward_passes(base: type) -> Iterator[tuple[type, CodeType]]:
    kind: Any
    for kind in base.__subclasses__():
        if "forward" in vars(kind) and (code := getattr(inspect.unwrap(kind.forward), "__code__", None)):
            yield kind, code
        yield from _forward_passes(kind)


def _place(code: CodeType) -> tuple[str, str, int]:
    """It stays the same when Dynamo rewrites the code."""
    return code.co_filename, code.co_name, code.co_firstlineno
