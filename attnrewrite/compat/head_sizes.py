"""Remembers the head sizes for which a frame was compiled, to tell one that varies from one that is only symbolic."""

from __future__ import annotations

from types import CodeType
from weakref import WeakKeyDictionary

from torch._guards import CompileContext

from .dynamo import is_recompiling, traced_code

_so_far = WeakKeyDictionary[CodeType, dict[str, set[int]]]()  # for each frame, by a place in the source
_before = WeakKeyDictionary[CompileContext, dict[str, set[int]]]()  # the same, as each compilation found it


def differs_from_earlier(size: int, place: str) -> bool:
    """Notes the size. True if earlier compilations of the current frame had only other sizes at this place."""
    code, compilation = traced_code(), CompileContext.try_get()
    if code is None or compilation is None:
        return False
    if compilation not in _before:
        _before[compilation] = _so_far.get(code, {}) if is_recompiling() else {}
        _so_far[code] = {key: set(sizes) for key, sizes in _before[compilation].items()}
    _so_far[code].setdefault(place, set()).add(size)
    return size not in _before[compilation].get(place, {size})
