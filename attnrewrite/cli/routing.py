"""In a script under the command `run`: gives `torch.compile` calls our backend."""

from __future__ import annotations

import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ..compat.encoders import trace_through_encoders
from ..compile.backend import backend
from ..report import note
from . import summary
from .launching import OPTIONS

# What compiles the rewritten graph, for each backend that a script may name. Others may not know our operators.
COMPILERS = {"inductor": None, "attnrewrite": None, "aot_eager": "aot_eager", "eager": "eager"}
COMMAND_OPTIONS = json.loads(os.environ.get(OPTIONS, "{}"))


def route(arguments: dict[str, Any]) -> dict[str, Any]:
    """The keyword arguments to call `torch.compile` with."""
    summary.note_a_compile_call()
    if (named := arguments.get("backend")) is None:
        named = torch.compiler.get_default_backend() if hasattr(torch.compiler, "get_default_backend") else "inductor"
    uses_aoti = (arguments.get("options") or {}).get("use_aoti")
    if isinstance(named, str) and named in COMPILERS and not uses_aoti:
        return arguments | {"backend": RoutedBackend(COMPILERS[named])}
    name = "use_aoti" if uses_aoti else getattr(named, "__name__", named)
    note(f"a torch.compile call that asks for {name} keeps its own backend")
    return arguments


@dataclass(frozen=True)
class RoutedBackend:
    """Adds the command's options, as `torch.compile` refuses `options` beside a `mode`.

    It is pickled with a compiled model, so a saved file refers to this class by its module and name.
    """

    compiler: str | None
    __name__ = "attnrewrite"

    def __call__(self, graph: fx.GraphModule, inputs: Sequence[Any], mode: Any = None, options: Any = None) -> Any:
        if self.compiler:  # those backends ignore a mode and options
            return backend(graph, inputs, options=COMMAND_OPTIONS | {"compiler": self.compiler})
        return backend(graph, inputs, mode=mode, options=(options or {}) | COMMAND_OPTIONS)

    def reset(self) -> None:
        backend.reset()  # type: ignore[attr-defined]


trace_through_encoders(__name__)
