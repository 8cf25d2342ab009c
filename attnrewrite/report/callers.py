"""Finds the user's line behind a call of our own functions."""

from __future__ import annotations

import inspect
from types import CodeType
from typing import NamedTuple

FUNCTIONAL, INTEGRATIONS = "attnrewrite.functional", "attnrewrite.integrations"
COMPATIBLE_MODULES = ("flash_attn", "natten", "xformers")  # the functions of all others are exported by `functional`


class Caller(NamedTuple):
    source: str | None  # `file:line`; None for the generated code of a graph
    call: str | None  # the public name by which it entered a direct call, if it did
    code: CodeType | None = None  # of the function that holds the line


def current_caller(past_graphs: bool = False) -> Caller:
    """The innermost frame of this thread that is neither torch's nor ours."""
    frame, call = inspect.currentframe(), None
    while frame:
        module = frame.f_globals.get("__name__", "")
        is_generated = frame.f_code.co_filename.startswith("<eval_with_key>")
        if is_generated and not past_graphs:
            return Caller(None, call)
        if not is_generated and module.partition(".")[0] not in ("torch", "attnrewrite"):
            return Caller(f"{frame.f_code.co_filename}:{frame.f_lineno}", call, frame.f_code)
        if module.startswith((FUNCTIONAL, INTEGRATIONS)):
            call = public_name(module, frame.f_code.co_name)
        frame = frame.f_back
    return Caller("unknown", call)


def public_name(module: str, function: str) -> str:
    if module.startswith(INTEGRATIONS):
        return 'attn_implementation="attnrewrite"'
    function = function.removeprefix("torch_dynamo_resume_in_").partition("_at_")[0]
    return f"{module if module.rpartition('.')[2] in COMPATIBLE_MODULES else FUNCTIONAL}.{function}"
