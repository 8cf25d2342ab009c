"""Reads a COO or CSR tensor as the mask of an attention, and remembers the result while that tensor lives."""

from __future__ import annotations

import uuid
from collections.abc import Callable
from functools import cached_property

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.tensors import coo_entries
from ..runtime.constant_cache import hold, is_capturing, ready
from ..spec.pairs import Pairs

_known: WeakIdKeyDictionary = WeakIdKeyDictionary()


class SparseMask:
    def __init__(self, mask: Tensor) -> None:
        with torch.inference_mode(False):  # a later call may train
            self.shape, self.name = (*[1] * (4 - mask.ndim), *mask.shape), uuid.uuid4().hex
            self._parts = [x.clone() for x in _parts(mask)]
            places = _places(mask)
            places = (places[_parts(mask)[-1].flatten()] if mask.dtype == torch.bool else places).unique()
            pairs = Pairs.of(places // self.shape[3], places % self.shape[3], self.shape[:3])
        self.device, self.by_query = mask.device, ready(pairs, mask.device)

    @staticmethod
    def of(mask: Tensor, anew: bool = False) -> tuple[SparseMask, Callable[[], bool]]:
        """A reading, perhaps an earlier one, and a test of whether it still holds.

        Nothing counts edits of a sparse tensor's indices, so they are compared. The test waits for that comparison
        alone, and a kernel that is queued before the test keeps the GPU busy meanwhile.
        """
        known = None if anew else _known.get(mask)
        if known is None or not known._fits(mask):
            known = _known[mask] = SparseMask(mask)
            return known, lambda: True
        if is_capturing(mask.device):
            return known, lambda: True
        hold(known._parts)
        same = torch.stack([(a == b).all() for a, b in zip(known._parts, _parts(mask), strict=True)]).all()
        if not mask.is_cuda:
            return known, lambda: bool(same)
        same = same.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(mask.device).record_event()
        return known, lambda: copied.synchronize() or bool(same)

    def _fits(self, mask: Tensor) -> bool:
        outlines = [[(x.shape, x.device) for x in parts] for parts in (self._parts, _parts(mask))]
        return outlines[0] == outlines[1] and self.shape[4 - mask.ndim :] == mask.shape

    @cached_property
    def by_key(self) -> Pairs:
        return ready(self.by_query.transposed(self.shape[3]), self.device)

    @cached_property
    def dense(self) -> Tensor:
        with torch.inference_mode(False):
            return ready(self.by_query.dense(self.shape[3]), self.device)

    @cached_property
    def occupancy(self) -> float:
        return self.by_query.occupancy(self.shape[3])


def _parts(mask: Tensor) -> list[Tensor]:
    """All that the reading depends on."""
    mask = mask.detach()
    if mask.layout == torch.sparse_coo:
        *indices, values = coo_entries(mask)
    else:
        indices, values = [mask.crow_indices(), mask.col_indices()], mask.values()
    return [*indices, values] if mask.dtype == torch.bool else indices


def _places(mask: Tensor) -> Tensor:
    """The flat position of each stored entry. PyTorch does not check the indices of a sparse tensor, so this does."""
    if mask.layout == torch.sparse_coo:
        places = _parts(mask)[0].new_zeros(())
        for dim, (index, size) in enumerate(zip(_parts(mask)[0], mask.shape, strict=True)):
            places = places * size + _in_range(index, size, f"an index along dimension {dim}")
        return places
    offsets, columns = (x.long() for x in _parts(mask)[:2])
    if offsets.shape != (*mask.shape[:-2], mask.size(-2) + 1) or columns.shape[:-1] != mask.shape[:-2]:
        raise ValueError(f"the mask of shape {tuple(mask.shape)} has crow_indices of shape {tuple(offsets.shape)}")
    if (offsets[..., 0] != 0).any() or (offsets[..., -1] != columns.size(-1)).any() or (offsets.diff() < 0).any():
        raise ValueError(f"the mask's crow_indices must rise from 0 to its {columns.size(-1)} entries")
    lines = torch.repeat_interleave(offsets.diff().flatten())
    return lines * mask.size(-1) + _in_range(columns.flatten(), mask.size(-1), "a column index")


def _in_range(index: Tensor, size: int, what: str) -> Tensor:
    if len(wrong := index[(index < 0) | (index >= size)]):
        raise ValueError(f"the mask has {what} of {int(wrong[0])}, outside 0 to {size - 1}")
    return index
