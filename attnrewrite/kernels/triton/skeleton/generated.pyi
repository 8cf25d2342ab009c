"""What `codegen.py` defines for a spec. `i` and `j` broadcast to the tile; `env` is laid out by `printer.Slots`."""

import triton.language as tl

SOFTMAX: bool
GATED: bool
ZERO_NAN_ROWS: bool
DROP_BELOW: int  # a weight is dropped if its 31 random bits are less than this
DROP_SCALE: float
DIM: int
VALUE_DIM: int
DIM_BLOCK: int  # see `layout.widths`
VALUE_BLOCK: int
ALIGNMENT: int
CELL: int
PRECISION: str
MAPPED: bool  # tiles come from a tile map
WIDE: bool  # offsets need 64 bits
FULL_TILES: bool  # without a tile map: the band is the whole mask
REVISIT: bool  # skipped tiles hold finite fills, which count in a row that has nothing better
UNDERFLOW: float
FULL_GAIN: float  # the true logit is `logit(...)` times this
PARTIAL_GAIN: float
FULL_TAME: bool  # logits are small enough to be scaled before their maximum is subtracted
PARTIAL_TAME: bool
EXACT_DELTA: bool  # `out . dout` is recomputed, because the rounding of `out` would show in a learned gradient
GRAD_GAIN: float  # the true gradient is `score_grad(...)` times this

def keep(b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple) -> tl.tensor: ...
def gate(b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple) -> tl.tensor: ...
def logit(
    score: tl.tensor, b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple, FULL: bool
) -> tl.tensor: ...
def ceiling(score: tl.tensor) -> tl.tensor: ...
def score_grad(
    score: tl.tensor,
    dlogit: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    env: tl.tuple,
    FULL: bool,
) -> tl.tensor: ...
def add_learned_grads(
    score: tl.tensor,
    dlogit: tl.tensor,
    dgate: tl.tensor,
    kept: tl.tensor,
    b: tl.tensor,
    h: tl.tensor,
    i: tl.tensor,
    j: tl.tensor,
    env: tl.tuple,
    sums: tl.tuple,
) -> None: ...

# For the tile map
def is_live(b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple) -> tl.tensor: ...
def is_full(b: tl.tensor, h: tl.tensor, i: tl.tensor, j: tl.tensor, env: tl.tuple) -> tl.tensor: ...
