"""Imports the skeleton together with the source that is generated for a spec.

Triton takes constants and the functions that a kernel calls from module globals. So each generated source gets its own
copy of the skeleton's modules, in a package that is named after its digest and stays in `sys.modules` only meanwhile.
"""

from __future__ import annotations

import hashlib
import importlib
import linecache
import logging
import sys
import threading
import weakref
from functools import lru_cache
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from .. import arguments, device

log = logging.getLogger("attnrewrite")
_importing = threading.Lock()


class Source(NamedTuple):
    """The text of the modules `skeleton.constants` and `skeleton.formulas`."""

    constants: str = ""
    formulas: str = ""


class _Listing:
    """Keeps generated source in `linecache`, where `inspect` finds it, while a kernel has this object in reach."""

    def __init__(self, filename: str, text: str) -> None:
        self.entry = len(text), None, text.splitlines(keepends=True), filename
        weakref.finalize(self, linecache.cache.pop, filename, None)


_listings = weakref.WeakValueDictionary[str, _Listing]()


@lru_cache(maxsize=512)
def build(source: Source, name: str) -> ModuleType:
    """A module of the skeleton, such as `sm90.skeleton.forward`.

    It gains `DIGEST`, an argument of its kernels that keeps Triton's cache from mixing up two generated sources.
    """
    text = "\n".join(source)
    digest = hashlib.sha256(text.encode()).hexdigest()[:32]
    if any(source):
        log.debug("generated Triton source %s:\n%s", digest, text)
    package, filename = ModuleType(f"attnrewrite_{digest}"), f"<attnrewrite {digest}>"
    package.__path__, root = [str(Path(arguments.__file__).parent)], package.__name__
    with _importing:
        listing = _listings[filename] = _listings.get(filename) or _Listing(filename, source.formulas)
        linecache.cache[filename] = listing.entry
        try:
            sys.modules |= {root: package, f"{root}.arguments": arguments}
            for part, code in source._asdict().items():
                generated = sys.modules[f"{root}.skeleton.{part}"] = ModuleType(f"{root}.skeleton.{part}")
                vars(generated).update(__package__=f"{root}.skeleton", _listing=listing)
                exec(compile(code, filename, "exec", dont_inherit=True), vars(generated))
            module = importlib.import_module(f"{root}.{name}")
        finally:
            for imported in [x for x in sys.modules.copy() if x.startswith(root)]:
                del sys.modules[imported]
    vars(module).update(DIGEST=digest, _listing=listing)
    return module


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)


def has_ptx() -> bool:
    return not (is_interpreted() or device.is_rocm())
