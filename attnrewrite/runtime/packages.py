"""Imports an optional package, or says why that fails."""

from __future__ import annotations

import importlib.metadata
import inspect
import re
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from types import ModuleType
from typing import Any

from ..compat.operators import behind_custom_operator
from ..spec.isolation import isolated
from .provider import Refusal

_failures: dict[str, Refusal] = {}  # a failed import is slow, and would be tried anew each time


def load(module: str, package: str, calls: Mapping[str, Sequence[str]] | None = None) -> ModuleType | Refusal:
    """`calls` names functions, and arguments that they must take."""
    found = sys.modules.get(module) or _failures.get(module) or _import(module, package)
    if isinstance(found, Refusal):
        _failures[module] = found
        return found
    for name, arguments in (calls or {}).items():
        if not hasattr(found, name) or (arguments and set(arguments) - parameters(getattr(found, name)).keys()):
            return Refusal(f"it needs another version of {package}, whose `{name}` is missing or differs")
    return found


@cache
def version(distribution: str) -> tuple[int, ...]:
    """`(0,)` if it is not installed."""
    found = next(iter(importlib.metadata.distributions(name=distribution)), None)
    return release(found.version) if found else (0,)


def release(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:3]))


def require(found: ModuleType | Refusal, kernel: str) -> ModuleType:
    if isinstance(found, Refusal):
        raise RuntimeError(f"this attention was rewritten for the kernel {kernel}, but {found.reason}")
    return found


@isolated
def _import(module: str, package: str) -> ModuleType | Refusal:
    try:
        return importlib.import_module(module)
    except Exception as error:  # a build for another torch fails in many ways
        if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
            return Refusal(f"it needs the package {package}")
        return Refusal(f"importing {package} fails with {type(error).__name__}: {' '.join(str(error).split())}")


@cache
def parameters(function: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(behind_custom_operator(function)).parameters
