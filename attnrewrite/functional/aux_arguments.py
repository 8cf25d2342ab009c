"""The two further arguments that FlashAttention 4 passes to a `mask_mod` or a `score_mod`."""

from __future__ import annotations

from collections.abc import Sequence
from types import FunctionType
from typing import Any

from torch import Tensor

from .recording import MaskMod


class SeqlenInfo:
    """Describes sequence `b`. An offset is its place among packed tokens, and 0 on a side that is not packed."""

    def __init__(self, b: Tensor, offsets: list[Tensor], extents: Sequence[int], packed: tuple[bool, bool]) -> None:
        self._b, self._offsets, self._extents, self._packed = b, offsets, extents, packed

    @property
    def seqlen_q(self) -> Tensor | int:
        return self._length(self._offsets[0]) if self._packed[0] else self._extents[2]

    @property
    def seqlen_k(self) -> Tensor | int:
        return self._length(self._offsets[-1]) if self._offsets else self._extents[3]

    @property
    def offset_q(self) -> Tensor | int:
        return self._offsets[0][self._b].long() if self._packed[0] else 0

    @property
    def offset_k(self) -> Tensor | int:
        return self._offsets[-1][self._b].long() if self._packed[1] else 0

    def _length(self, offsets: Tensor) -> Tensor:
        return offsets[self._b + 1].long() - offsets[self._b].long()


def check_aux_tensors(aux_tensors: Any, has_a_reader: bool) -> None:
    if not isinstance(aux_tensors, list | tuple) or not all([isinstance(x, Tensor) for x in aux_tensors]):  # noqa: C419, for Dynamo
        raise TypeError(f"aux_tensors must be a list of tensors, not {type(aux_tensors).__name__}")
    if not has_a_reader:
        raise ValueError("aux_tensors needs a mask_mod or a score_mod")


def without_them(name: str, function: Any, aux_tensors: Sequence[Tensor] | None, *sequences: Any) -> MaskMod:
    """The function with FlexAttention's signature. `sequences` are the arguments of `SeqlenInfo` after `b`."""
    plain, count = ("score, b, h, i, j", 5) if name == "score_mod" else ("b, h, i, j", 4)
    if not callable(function):
        raise TypeError(f"{name} must be a function of ({plain}), not {type(function).__name__}")
    if aux_tensors is None and not (isinstance(function, FunctionType) and _required(function) == count + 2):
        return function

    def shortened(*args: Tensor) -> Tensor:
        return function(*args, SeqlenInfo(args[-4], *sequences), aux_tensors)

    return shortened


def _required(function: FunctionType) -> int:
    return function.__code__.co_argcount - len(function.__defaults__ or ())
