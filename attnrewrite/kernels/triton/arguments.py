"""The structures that the host passes to the kernels. Their leaves are tensors or integers.

Two rules keep them within what Triton 3.6 can do. A descriptor must be a parameter of its own, so a matrix and its
strides go apart. And no tuple holds both an integer and another tuple, or an inner 1 could turn into None.
"""

from __future__ import annotations

from enum import IntEnum
from typing import Any, NamedTuple


class Strides(NamedTuple):
    """Of q, k, v, the output or one of their gradients, in elements."""

    batch: int
    head: int
    row: int
    column: int


class ListingStrides(NamedTuple):
    """Of a tile map, a work list or the offsets of CSR pairs. An axis that the tensor lacks has the stride 0."""

    batch: int
    head: int
    line: int


class Sinks(NamedTuple):
    """One more logit for each row, which takes part in the softmax but has no value."""

    pointer: Any
    batch_stride: int
    head_stride: int
    row_stride: int


class Strided(NamedTuple):
    """A tensor of any rank that formulas load from, or add gradients to."""

    pointer: Any
    strides: tuple[Any, ...]


class Lengths(NamedTuple):
    """For jagged sequences the host passes the limits, which a program replaces with the lengths of its sequence."""

    queries: int
    keys: int
    pitch: Any = ()  # only if jagged, that of the statistics: the count of all queries, rounded up to `layout.PITCH`


class Inputs(NamedTuple):
    """What a spec's formulas can read, apart from the position of a pair."""

    lengths: Lengths
    tensors: tuple[Strided, ...] = ()  # the captured ones, by their number in the spec
    sizes: tuple[int, ...] = ()
    sequence: Any = ()  # the host leaves it empty; see `take_entry`


class Entry(IntEnum):
    """The fields at the start of each row of a work list."""

    BATCH = 0
    FIRST = 1  # the block's first position in its sequence
    QUERY_START = 2
    KEY_START = 3
    QUERIES = 4
    KEYS = 5
    USED = 6  # only in the first row: how many rows hold a block. The others are never written
