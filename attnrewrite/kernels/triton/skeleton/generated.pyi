"""What is generated for a spec. `i` and `j` broadcast to the tile; `env` is laid out by `printer.Slots`."""

from typing import TypeAlias

import triton.language as tl

SOFTMAX: bool
COARSE: bool  # scores are rounded to bfloat16 in eager
INTERPRETED: bool
GATED: bool
ZERO_NAN_ROWS: bool
DROP_BELOW: int  # a weight is dropped if its 31 random bits are less than this
DROP_SCALE: float
DIM: int
VALUE_DIM: int
DIM_BLOCK: int  # see `layout.widths`
VALUE_BLOCK: int
ALIGNMENT: int
PITCH: int
STATISTICS: int  # this and the next four are `layout.Statistic`
ROW_MAX: int
ROW_LOG2_SUM: int
ROW_LOG2_TOTAL: int
ROW_REVISITED: int
CELL: int
HEADER: int
ROOM_STEP: int
EARLY: bool  # see `early.py`
SPATIAL: bool  # tokens are visited in boxes; see `walk.py`
RAGGED: bool  # some places in a tile may hold no token
PRECISION: str
MAPPED: bool  # tiles come from a tile map
SORTED: bool  # see `tile_map._sorted`
EVEN_QUERIES: bool  # no tile reaches past their end
EVEN_KEYS: bool
WIDE: bool  # offsets need 64 bits
FULL_TILES: bool  # without a tile map: the band is the whole mask
REVISIT: bool  # skipped tiles hold finite fills, which count in a row that has nothing better
UNDERFLOW: float
FULL_GAIN: float  # the true logit is `logit(...)` times this
PARTIAL_GAIN: float
FULL_TAME: bool  # logits are small enough to be scaled before their maximum is subtracted
PARTIAL_TAME: bool
EXACT_DELTA: bool  # `out . dout` is recomputed, because the rounding of `out` would show in a learned gradient
POOLED: bool  # the learned gradients follow from the logits' gradients summed over the batch
SHARED_TILES: bool  # `loaded` is the same for the whole batch
GRAD_GAIN: float  # the true gradient is `score_grad(...)` times this

_T: TypeAlias = tl.tensor

def place(start: _T, offsets: _T, SIDE: int) -> tl.tuple:
    """The queries (0) or keys (1) at these places of the walk, then their digits. A gap lies past the last token."""

def cells_of(env: tl.tuple, SIDE: int) -> _T: ...
def load_tiles(b: _T, h: _T, rows: tl.tuple, columns: tl.tuple, env: tl.tuple) -> tl.tuple:
    """`loaded`: digits and tile-sized loads. Made after the first product, these would spoil its layout."""

def keep(b: _T, h: _T, i: _T, j: _T, env: tl.tuple, loaded: tl.tuple) -> _T: ...
def gate(b: _T, h: _T, i: _T, j: _T, env: tl.tuple, loaded: tl.tuple) -> _T: ...
def logit(score: _T, b: _T, h: _T, i: _T, j: _T, env: tl.tuple, loaded: tl.tuple, FULL: bool) -> _T: ...
def ceiling(score: _T) -> _T: ...
def score_grad(
    score: _T, dlogit: _T, b: _T, h: _T, i: _T, j: _T, env: tl.tuple, loaded: tl.tuple, FULL: bool
) -> _T: ...
def add_learned_grads(
    score: _T,
    dlogit: _T,
    dgate: _T,
    kept: _T,
    b: _T,
    h: _T,
    i: _T,
    j: _T,
    env: tl.tuple,
    loaded: tl.tuple,
    sums: tl.tuple,
) -> None: ...

# For the Hopper kernels, where `columns` is `j`, the staged tile and the token conditions
STAGED: bool  # the copy engine brings the tiles of a mask or bias
STAGED_IF_FULL: bool  # full tiles need them too

def staged_corner(b: _T, h: _T, i: _T, j: _T, env: tl.tuple) -> tl.tuple: ...
def token_conditions(b: _T, h: _T, i: _T, j: _T, env: tl.tuple) -> tl.tuple:
    """The parts of the mask that compare what is loaded for each token."""

# For jagged sequences
JAGGED: bool
PADDING_COUNTS: bool
PADDING: float  # see `Jagged.padding`
TIGHT_QUERIES: bool
TIGHT_KEYS: bool
UNCUT_QUERIES: bool
UNCUT_KEYS: bool
ENTRY: int  # the number of fields in `work_list.Entry`, which follow
ENTRY_BATCH: int
ENTRY_FIRST: int
ENTRY_QUERY_START: int
ENTRY_KEY_START: int
ENTRY_QUERIES: int
ENTRY_KEYS: int

def start_of(b: _T, env: tl.tuple, SIDE: int) -> _T: ...
def judge_block(b: _T, first_i: _T, last_i: _T, first_j: _T, last_j: _T, env: tl.tuple) -> tl.tuple:
    """Whether a block with these corners may be live, and whether it must be full."""

# For the tile map
BOUNDED: bool  # the bounds of the mask's terms decide, so no pair is read
TERMS: int
BY_WORDS: bool  # the mask depends on nothing but a boolean matrix with aligned rows
LIVE_IF_TRUE: int
LIVE_IF_FALSE: int
MASKED_IF_TRUE: int
MASKED_IF_FALSE: int
GROUP: int
SHORT_LINE: int

def note_terms(Table: _T, real: _T, where: tl.tuple, b: _T, h: _T, tokens: tl.tuple, env: tl.tuple, SIDE: int) -> None:
    """Calls `note` for each term of that side."""

def judge(Table: _T, pitch: _T, row: _T, column: _T) -> tl.tuple:
    """Whether the blocks with these entries in the table may be live, and whether they must be full."""

def row_of_booleans(b: _T, h: _T, i: _T, env: tl.tuple) -> _T: ...
def is_live(b: _T, h: _T, rows: tl.tuple, columns: tl.tuple, env: tl.tuple) -> _T: ...
def is_full(b: _T, h: _T, rows: tl.tuple, columns: tl.tuple, env: tl.tuple) -> _T: ...
