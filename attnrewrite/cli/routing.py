"""In a script under the command `run`: gives `torch.compile` calls our backend, and prints the report at the end."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

from torch import fx

from ..compat.encoders import trace_through_encoders
from ..compile.backend import backend
from ..report import Report, record
from .launching import OPTIONS

# What compiles the rewritten graph, for each backend that a script may name. Others may not know our operators.
COMPILERS = {None: None, "inductor": None, "attnrewrite": None, "aot_eager": "aot_eager", "eager": "eager"}
_recording = contextlib.ExitStack()  # stays open until the process ends


def route(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments to call `torch.compile` with."""
    report, named = _report(), arguments.get("backend")
    if isinstance(named, str | None) and named in COMPILERS and not (arguments.get("options") or {}).get("use_aoti"):
        return arguments | {"backend": _backend(COMPILERS[named])}
    name = getattr(named, "__name__", named) or "use_aoti"
    if (warning := f"a torch.compile call that asks for {name} keeps its own backend") not in report.warnings:
        report.warnings.append(warning)
    return arguments


@cache
def _backend(compiler: str | None) -> Callable[..., Any]:
    """The command's options go in here, as `torch.compile` refuses `options` beside a `mode`."""
    ours = json.loads(os.environ.get(OPTIONS, "{}"))

    def attnrewrite(graph: fx.GraphModule, inputs: Sequence[Any], mode: Any = None, options: Any = None) -> Any:
        if compiler:  # those backends ignore a mode and options
            return backend(graph, inputs, options=ours | {"compiler": compiler})
        return backend(graph, inputs, mode=mode, options=(options or {}) | ours)

    attnrewrite.reset = backend.reset  # type: ignore[attr-defined]
    trace_through_encoders(__name__)
    return attnrewrite


@cache
def _report() -> Report:
    report = _recording.enter_context(record())
    atexit.register(_print, report, os.getpid())
    return report


def _print(report: Report, process: int) -> None:
    if os.getpid() == process:  # and not in a fork
        with contextlib.suppress(AttributeError, OSError, ValueError):  # the script may have closed it
            sys.stdout.flush()
        rank = os.environ.get("RANK")
        sys.stderr.write(f"rank {rank}: {report}\n" if rank else f"{report}\n")
