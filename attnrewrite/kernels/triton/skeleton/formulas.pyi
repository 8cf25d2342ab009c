"""The functions that are generated for a spec. One that no kernel of the spec calls may be None."""

from typing import TypeAlias

import triton.language as tl

from ..arguments import Inputs
from .structures import Pairs, Place

_T: TypeAlias = tl.tensor

def place(start: _T, offsets: _T, SIDE: int) -> Place:
    """The queries or keys at these places of the walk. A gap in a box lies past the last token."""

def cells_of(inputs: Inputs, SIDE: int) -> _T: ...
def load_tiles(b: _T, h: _T, rows: Place, columns: tl.tuple, inputs: Inputs) -> tl.tuple:
    """`Pairs.loaded`: digits and tile-sized loads. Made after the first product, these would spoil its layout."""

def find_in_pages(b: _T, j: _T, inputs: Inputs) -> tl.tuple:
    """The page of each key, and its place there."""

def keep(pairs: Pairs) -> _T: ...
def gate(pairs: Pairs) -> _T: ...
def logit(score: _T, pairs: Pairs, FULL: bool) -> _T: ...
def ceiling(score: _T) -> _T: ...
def score_grad(score: _T, dlogit: _T, pairs: Pairs, FULL: bool) -> _T: ...
def add_learned_grads(score: _T, dlogit: _T, dgate: _T, allowed: _T, pairs: Pairs, sums: tl.tuple) -> None:
    """`sums` has a `Strided` for each learned tensor. It is the next two in one."""

def find_shares(score: _T, dlogit: _T, dgate: _T, allowed: _T, pairs: Pairs) -> tl.tuple:
    """What each pair adds to the gradient of each learned load."""

def add_shares(shares: tl.tuple, allowed: _T, pairs: Pairs, sums: tl.tuple) -> None: ...
def key_limit(b: _T, inputs: Inputs) -> _T:
    """Only if `LIMITS_KEYS`: no key from here on is live."""

# For further products. Tuples have an entry for each, in the order of `further_products`.
def with_products(loaded: tl.tuple, tiles: tl.tuple) -> tl.tuple:
    """`Pairs.loaded`, from what `load_tiles` gave and a float32 tile of each product."""

def load_factors(b: _T, h: _T, tokens: _T, inputs: Inputs, SIDE: int) -> tl.tuple:
    """The rows of the factors for a column of queries or of keys."""

def product_tiles(
    of_queries: tl.tuple, of_keys: tl.tuple, b: _T, h: _T, rows: Place, columns: Place, inputs: Inputs, DOWN: int
) -> tl.tuple:
    """`DOWN` is the side that runs down a tile."""

def zero_factor_grads(ROWS: int) -> tl.tuple:
    """The `totals` of the next two: the gradients of a block of queries' learned factors."""

def add_factor_grads(
    totals: tl.tuple,
    score: _T,
    dlogit: _T,
    allowed: _T,
    pairs: Pairs,
    of_queries: tl.tuple,
    of_keys: tl.tuple,
    rows: Place,
    columns: Place,
    sums: tl.tuple,
) -> tl.tuple:
    """Gives the new `totals`, and adds the gradients of the other learned factors to their `sums`."""

def finish_factor_grads(totals: tl.tuple, b: _T, h: _T, i: _T, inputs: Inputs, sums: tl.tuple) -> None: ...

# For the Hopper kernels
def staged_corner(b: _T, h: _T, i: _T, j: _T, inputs: Inputs) -> tl.tuple: ...
def factor_heads(b: _T, h: _T, i: _T, j: _T, inputs: Inputs) -> tl.tuple:
    """The batch and the head of each factor of the further products."""

def token_conditions(b: _T, h: _T, i: _T, j: _T, inputs: Inputs) -> tl.tuple:
    """The parts of the mask that compare what is loaded for each token."""

# For the work list of jagged sequences
def start_of(b: _T, inputs: Inputs, SIDE: int) -> _T: ...

# For the tile map
def term(b: _T, h: _T, tokens: Place, inputs: Inputs, N: int) -> _T:
    """One of the mask's terms, for tokens of its side."""

def judge(Table: _T, pitch: _T, row: _T, column: _T) -> tl.tuple:
    """Whether the blocks with these entries in the table may be live, and whether they must be full."""

def judge_cells(b: _T, h: _T, first_i: _T, last_i: _T, first_j: _T, last_j: _T, inputs: Inputs) -> tl.tuple:
    """The same for the cells with these corners."""

def row_of_booleans(b: _T, h: _T, i: _T, inputs: Inputs) -> _T: ...
def is_live(b: _T, h: _T, rows: Place, columns: Place, inputs: Inputs) -> _T: ...
def is_full(b: _T, h: _T, rows: Place, columns: Place, inputs: Inputs) -> _T: ...

# For the kernels in 8 bits
def logit_slope(score: _T, pairs: Pairs) -> _T: ...
def masked_products(products: _T, inside: _T, pairs: Pairs) -> _T:
    """The integer products, of which the masked ones are lowered by `PENALTY` or more."""

# For the kernels for tangents. Each is the tangent of a function above, given those of its arguments.
def gate_tangent(pairs: Pairs) -> _T: ...
def logit_tangent(score: _T, tscore: _T, pairs: Pairs, FULL: bool) -> _T:
    """Unlike `logit`, it holds the gain of a fast exponent."""

def score_grad_tangent(score: _T, tscore: _T, dlogit: _T, tdlogit: _T, pairs: Pairs, FULL: bool) -> _T: ...
def share_tangents(
    score: _T, tscore: _T, dlogit: _T, tdlogit: _T, dgate: _T, tdgate: _T, allowed: _T, pairs: Pairs
) -> tl.tuple: ...
