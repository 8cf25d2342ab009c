"""Operators that only rearrange or repeat elements: where in its input each element of the result comes from."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import fx

from ...capture import calls
from .digits import D, Index, broadcast, flat, put, regroup, same

COPIES = {"clone", "contiguous"}
RESHAPES = {"view", "reshape", "_unsafe_view", "view_as", "reshape_as", "flatten", "unflatten", "squeeze", "unsqueeze"}


def _permute(index: Index[D], order: Sequence[int]) -> Index[D]:
    order = [dim % len(index) for dim in order]
    return tuple(index[order.index(dim)] for dim in range(len(index)))


def _swap(index: Index[D], a: int, b: int) -> Index[D]:
    return put(put(index, a, index[b]), b, index[a]) if index else index


def _move(index: Index[D], sources: Any, targets: Any) -> Index[D]:
    sources, targets = ([dim % len(index) for dim in ([x] if isinstance(x, int) else x)] for x in (sources, targets))
    others = iter(dim for dim in range(len(index)) if dim not in sources)
    return _permute(
        index, [sources[targets.index(dim)] if dim in targets else next(others) for dim in range(len(index))]
    )


def _tile(index: Index[D], shape: Sequence[Any], tiled: Sequence[Any]) -> Index[D] | None:
    extra = len(index) - len(shape)
    pairs = [
        regroup(digits, (whole // n, n)) for digits, n, whole in zip(index[extra:], shape, tiled[extra:], strict=True)
    ]
    return None if None in pairs else tuple(pair[1] for pair in pairs if pair)


def _interleave(index: Index[D], shape: Sequence[Any], repeats: Any, dim: int | None) -> Index[D] | None:
    if dim is None or hasattr(repeats := calls.example(repeats), "shape"):
        return None
    pair = regroup(index[dim], (shape[dim], repeats))
    return pair and put(index, dim, pair[0])


def _whole(index: Index[D], shape: Sequence[Any], result: Sequence[Any], dim: int) -> Index[D] | None:
    return index if same(shape[dim], result[dim]) else None


# (index in the result, arguments, shape of the input, shape of the result) -> index in the input
Rule = Callable[[Any, dict[str, Any], Sequence[Any], Sequence[Any]], Any]
RULES: dict[str, Rule] = {
    **dict.fromkeys(("alias", "detach", "lift_fresh_copy", *COPIES), lambda index, a, shape, result: index),
    **dict.fromkeys(RESHAPES, lambda index, a, shape, result: regroup(flat(index), shape)),
    **dict.fromkeys(("expand", "expand_as", "broadcast_to"), lambda index, a, shape, result: broadcast(index, shape)),
    **dict.fromkeys(("repeat", "tile"), lambda index, a, shape, result: _tile(index, shape, result)),
    **dict.fromkeys(("transpose", "swapdims"), lambda index, a, shape, result: _swap(index, a["dim0"], a["dim1"])),
    **dict.fromkeys(("t", "numpy_T"), lambda index, a, shape, result: index[::-1]),
    **dict.fromkeys(("movedim", "moveaxis"), lambda index, a, *_: _move(index, a["source"], a["destination"])),
    **dict.fromkeys(("slice", "narrow"), lambda index, a, shape, result: _whole(index, shape, result, a["dim"])),
    "swapaxes": lambda index, a, shape, result: _swap(index, a["axis0"], a["axis1"]),
    "mT": lambda index, a, shape, result: _swap(index, -1, -2),
    "permute": lambda index, a, shape, result: _permute(index, a["dims"]),
    "repeat_interleave": lambda index, a, shape, result: _interleave(index, shape, a["repeats"], a.get("dim")),
    "select": lambda index, a, shape, result: regroup(flat(index), shape) if same(shape[a["dim"]], 1) else None,
}


def is_view(node: fx.Node) -> bool:
    if not calls.is_aten(node) or calls.name_of(node) not in RULES:
        return False
    source = calls.example(calls.arguments(node).get("input"))
    return source is not None and source.dtype == calls.example(node).dtype


def source_index(node: fx.Node, index: Index[D]) -> Index[D] | None:
    """None where that takes arithmetic on the index, as a partial slice does."""
    named = calls.arguments(node)
    return RULES[calls.name_of(node)](index, named, calls.example(named["input"]).shape, calls.example(node).shape)
