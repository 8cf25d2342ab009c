"""What the Python stack tells about code that runs outside a graph."""

from __future__ import annotations

import inspect
from collections.abc import Iterator
from itertools import dropwhile, takewhile
from types import FrameType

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
    """The name of the `autograd.Function` whose forward pass is running, if an argument needs a gradient."""
    for frame in _frames_within_compile():
        if (_module(frame), frame.f_code.co_name) == ("torch.autograd.function", "apply"):
            arguments = tree_leaves(frame.f_locals["args"])
            if any(isinstance(x, torch.Tensor) and x.requires_grad for x in arguments):
                return str(frame.f_locals["cls"].__name__)
    return None
