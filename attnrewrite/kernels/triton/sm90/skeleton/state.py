"""The structures that the loader and the warpgroups of a Hopper kernel share."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from ...arguments import Inputs, ListingStrides
from ...skeleton.tiles import Schedule
from .rings import Ring

# The places of a row's numbers within one slot of a `VectorRing`
DELTA_VECTOR, MAX_VECTOR, SUM_VECTOR, TOTAL_VECTOR, VECTORS = map(gl.constexpr, range(5))
PLACE = gl.constexpr(3)


class Work(NamedTuple):
    """The kernel's parameters from which an item's block and its tiles follow."""

    Listings: gl.tensor
    listing_strides: ListingStrides
    inputs: Inputs
    heads: gl.tensor
    group: gl.tensor
    low: gl.tensor
    high: gl.tensor
    wave: gl.tensor
    last_wave: gl.tensor
    items: gl.tensor
    Revisited: gl.tensor  # None in the forward pass


class Queue(NamedTuple):
    """A `Ring` of two tickets, by which the loader tells the warpgroups what to work on.

    A ticket is twice an item's number, plus one if it is being redone with all tiles; or -1 for no item. In the forward
    pass, each warpgroup answers whether the item must be redone. The loader reads that when the slot comes up again, so
    that pass ends after two tickets of no item in a row.
    """

    buffers: gl.shared_memory_descriptor
    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    places: gl.shared_memory_descriptor  # for each ticket, the first `PLACE` fields of its `Block`
    answers: gl.shared_memory_descriptor


class Block(NamedTuple):
    """The rows of one item, from `first` on."""

    b: gl.tensor
    h: gl.tensor
    first: gl.tensor
    Listings: gl.tensor
    inputs: Inputs


class Steps(NamedTuple):
    """Those of one block. The first `masked` ones need a mask."""

    total: gl.tensor
    masked: gl.tensor
    in_order: gl.tensor  # step n takes tile n, whatever `tiles` says
    tiles: Schedule


class Uses(NamedTuple):
    """A program's steps for earlier blocks, and those among them that had a staged tile."""

    steps: gl.tensor
    staged: gl.tensor


class KeyStreams(NamedTuple):
    """What a block of queries takes a tile of in each step. `Staged` is a mask or bias."""

    K: gl.tensor
    V: gl.tensor
    Staged: gl.tensor


class KeyRings(NamedTuple):
    k: Ring
    v: Ring
    staged: Ring


class QueryStreams(NamedTuple):
    """What a block of keys takes a tile of in each step."""

    Q: gl.tensor
    DOut: gl.tensor
    Staged: gl.tensor
    Stats: gl.tensor
    Delta: gl.tensor


class VectorRing(NamedTuple):
    """A `Ring` with `VECTORS` vectors in each slot."""

    full: gl.shared_memory_descriptor
    empty: gl.shared_memory_descriptor
    vectors: gl.shared_memory_descriptor
    flags: gl.shared_memory_descriptor  # for each slot, whether any row is marked as huge; only for `MARKS_HUGE_ROWS`


class QueryRings(NamedTuple):
    q: Ring
    dout: Ring
    staged: Ring
    rows: VectorRing  # the statistics of the queries, and their `out . dout`


class OwnKeys(NamedTuple):
    """Those of one warpgroup, with their values, in registers or in shared memory."""

    first: gl.tensor
    k: gl.tuple
    v: gl.tuple
    value_buffers: gl.shared_memory_descriptor  # of all warpgroups


class StagedColumns(NamedTuple):
    """Takes the place of the keys' `Place` in `load_tiles`, with what has been loaded already."""

    token: gl.tensor
    digits: gl.tuple
    first: gl.tensor
    staged: gl.tensor
    conditions: gl.tuple
