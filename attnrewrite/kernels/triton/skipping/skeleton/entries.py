"""Reads a program's entry in the work list of jagged sequences, which `../work_list.py` describes."""

from typing import NamedTuple

import triton
import triton.language as tl

from ...arguments import Inputs, Lengths
from ...skeleton.constants import (
    ENTRY,
    ENTRY_BATCH,
    ENTRY_FIRST,
    ENTRY_KEY_START,
    ENTRY_KEYS,
    ENTRY_QUERIES,
    ENTRY_QUERY_START,
    ENTRY_USED,
)


class Sequence(NamedTuple):
    starts: tl.tuple  # its first query and its first key among all tokens, by `SIDE`
    padding: tl.tensor  # the count of keys that padding would add


@triton.jit
def listed_items(Table: tl.tensor, heads: tl.tensor) -> tl.tensor:
    """The host knows only a bound on their number."""
    return tl.load(Table + ENTRY_USED) * heads


@triton.jit
def take_entry(Table: tl.tensor, room: tl.tensor, inputs: Inputs, heads: tl.tensor, item: tl.tensor) -> tl.tuple:
    """An item's batch, head, first row and listing, and the inputs with the lengths of its sequence."""
    Entry = Table + (item // heads).to(tl.int64) * room
    lengths = Lengths(tl.load(Entry + ENTRY_QUERIES), tl.load(Entry + ENTRY_KEYS), inputs.lengths.pitch)
    starts = tl.load(Entry + ENTRY_QUERY_START), tl.load(Entry + ENTRY_KEY_START)
    own = Inputs(lengths, inputs.tensors, inputs.sizes, Sequence(starts, inputs.lengths.keys - lengths.keys))
    return tl.load(Entry + ENTRY_BATCH), item % heads, tl.load(Entry + ENTRY_FIRST), Entry + ENTRY, own
