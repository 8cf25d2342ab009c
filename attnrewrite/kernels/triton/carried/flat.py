"""Wraps a kernel in one whose parameters are only tensors and integers, as Inductor takes no tuples.

Inductor copies the source of a kernel and of the functions that it names, but no classes. So the wrapper names only a
function that runs while Triton compiles, and fetches the kernel and the classes of its arguments from `PARTS`.
"""

from __future__ import annotations

import hashlib
import linecache
from functools import cache
from typing import Any, NamedTuple

import torch

from ....files import fingerprint
from ....runtime.plans import Buffer
from ..arguments import ListingStrides, Sinks, Strided, Strides
from ..layout import Unspecialised

PREFIX = "attnrewrite_"  # of the names of the wrappers
WITH_STRIDES = Strides, ListingStrides, Sinks, Strided
PARTS: dict[str, Any] = {}
TEMPLATE = """import triton
import triton.language as tl


@triton.constexpr_function
def attnrewrite_part(key):
    from {module} import PARTS

    return PARTS[key]


@triton.jit
def {name}({parameters}):
    attnrewrite_part("{key}")({arguments})
"""


class Flat(NamedTuple):
    kernel: Any
    arguments: dict[str, Any]  # buffers and sizes


def flattened(function: Any, arguments: dict[str, Any], unspecialised: set[str]) -> Flat:
    """A parameter whose name is in capitals is a constant, as in the whole skeleton."""
    leaves: dict[str, Any] = {}

    def parameter(value: Any) -> str:
        known = (name for name, x in leaves.items() if x is value and isinstance(x, Buffer))
        leaves[name := next(known, f"x{len(leaves)}")] = value
        return name

    def source_of(x: Any, is_stride: bool = False) -> str:
        """Inductor passes a dynamic size in 64 bits, which only a stride can need."""
        if isinstance(x, tuple):
            kind = type(x)
            items = "".join(f"{source_of(item, is_stride or kind in WITH_STRIDES)}, " for item in x)
            return f"({items})" if kind is tuple else f'attnrewrite_part("{_listed(kind.__name__, kind)}")({items})'
        if isinstance(x, Unspecialised | torch.SymInt):
            name = parameter(x.value if isinstance(x, Unspecialised) else x)
            return name if is_stride else f"tl.cast({name}, tl.int32)"
        return "None" if x is None else parameter(x)

    given = {name: Unspecialised(x) if name in unspecialised else x for name, x in arguments.items()}
    sources = [repr(x) if _is_constant(name, x) else source_of(x) for name, x in given.items()]
    key = _listed(f"{function.__name__} {arguments['DIGEST']} {fingerprint()}", function)
    name = PREFIX + function.__name__
    parts = {"name": name, "parameters": ", ".join(leaves), "key": key, "arguments": ", ".join(sources)}
    return Flat(_defined(name, TEMPLATE.format(module=__name__, **parts)), leaves)


def _is_constant(name: str, value: Any) -> bool:
    return name.isupper() and not isinstance(value, Buffer)


def _listed(key: str, part: Any) -> str:
    PARTS[key] = part
    return key


@cache
def _defined(name: str, text: str) -> Any:
    filename = f"<attnrewrite {hashlib.sha256(text.encode()).hexdigest()[:32]}>"
    linecache.cache[filename] = len(text), None, text.splitlines(keepends=True), filename
    exec(compile(text, filename, "exec", dont_inherit=True), names := {"__name__": __name__})
    return names[name]
