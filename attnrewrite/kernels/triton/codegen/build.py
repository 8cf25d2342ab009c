"""Joins generated source with the skeleton, and hands the result to Triton."""

from __future__ import annotations

import hashlib
import linecache
import logging
import weakref
from functools import lru_cache
from pathlib import Path
from types import CodeType, SimpleNamespace

from ....runtime import packages
from ..sm90.audit import disassembler

GLUON_RELEASES = (3, 6), (3, 7), (3, 8)
log = logging.getLogger("attnrewrite")
SKELETON = Path(__file__).parents[1]


class _Listing:
    """Keeps generated source in `linecache` for as long as a kernel has this object among its globals."""

    def __init__(self, filename: str) -> None:
        weakref.finalize(self, linecache.cache.pop, filename, None)


_listings = weakref.WeakValueDictionary[str, _Listing]()


@lru_cache
def _skeleton(name: str) -> CodeType:
    pattern = f"sm90/skeleton/{name[7:]}.py" if name.startswith("hopper_") else f"**/skeleton/{name}.py"
    path = min(SKELETON.glob(pattern))
    return compile(path.read_text(), str(path), "exec", dont_inherit=True)


@lru_cache(maxsize=256)
def build(generated: str, *skeleton: str) -> SimpleNamespace:
    """The kernels, and `DIGEST`: an argument that keeps Triton's cache from mixing up two generated sources."""
    digest = hashlib.sha256(generated.encode()).hexdigest()[:32]
    filename = f"<attnrewrite {digest}>"
    if generated:
        log.debug("generated Triton source %s:\n%s", digest, generated)
    listing = _listings[filename] = _listings.get(filename) or _Listing(filename)
    linecache.cache[filename] = (len(generated), None, generated.splitlines(keepends=True), filename)  # for `inspect`
    namespace = {"__name__": __name__, "_listing": listing}
    for code in (*map(_skeleton, skeleton), compile(generated, filename, "exec", dont_inherit=True)):
        exec(code, namespace)
    return SimpleNamespace(**namespace, DIGEST=digest)


def has_gluon() -> bool:
    """Its rules for barriers may change with any release, so only those that ran on a GPU count."""
    return packages.version("triton")[:2] in GLUON_RELEASES and not is_interpreted() and bool(disassembler())


def is_interpreted() -> bool:
    import triton

    return bool(triton.knobs.runtime.interpret)
