"""The constants that are generated for a spec. Each is a `tl.constexpr`."""

SOFTMAX: bool
APPROXIMATE_TANH: bool  # eager rounds the scores to bfloat16, which is coarser than the hardware's tanh
PTX: bool  # NVIDIA's assembly can be inlined
GATED: bool
ZERO_NAN_ROWS: bool
CONFINED: bool  # see `Variant.confined`
FLAGS_BY_ROW: bool  # `OnlyIf` has a flag for each row
REMAINDERS: bool  # `Spare` takes the remainder of the output; see `runtime/unrounded.py`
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
ROW_MARK: int
CELL: int
HEADER: int
ROOM_STEP: int
EARLY: bool  # see `early.py`
SPATIAL: bool  # tokens are visited in boxes; see `walk.py`
RAGGED: bool  # some places in a tile may hold no token
PRECISION: str
WARPS_BY_ROWS: bool  # see `deal_rows_to_warps`
MAPPED: bool  # tiles come from a tile map
LIMITS_KEYS: bool  # see `Tiling.key_limit`
SORTED: bool  # see `tile_map._sorted`
EVEN_QUERIES: bool  # no tile reaches past their end
EVEN_KEYS: bool
WIDE: bool  # offsets need 64 bits
FULL_TILES: bool  # without a tile map: the band is the whole mask
ONLY_FULL_TILES: bool  # no block of queries meets a partial tile
REVISIT: bool  # skipped tiles hold finite fills, which count in a row that has nothing better
UNDERFLOW: float
FULL_GAIN: float  # the true logit is `logit(...)` times this
PARTIAL_GAIN: float
FULL_FAST_EXP: bool  # one multiply-add scales a score and subtracts the maximum, which a huge fill rules out
PARTIAL_FAST_EXP: bool
PEAK_IN_BITS: bool  # all tiles are fast and no cap bounds the logits: a row's maximum is times log2(e)
MARKS_HUGE_ROWS: bool  # with `PEAK_IN_BITS` and a score that is only scaled; see `softmax.py`
EXACT_DELTA: bool  # `out . dout` is recomputed, because the rounding of `out` would show in a learned gradient
POOLED: bool  # the learned gradients follow from the logits' gradients summed over the batch
SHARED_TILES: bool  # `loaded` is the same for the whole batch
BATCH_SHARES_A_MATRIX: bool  # a bias for each head and pair
PRODUCTS: int  # how many further products the score has
PRODUCT_FEATURES: int  # of all those
GRAD_GAIN: float  # the true gradient is `score_grad(...)` times this

# For the Hopper kernels
GLUON: bool  # it is one of them
KEY_PARTS: tuple[int, ...]  # the features, as `products.py` takes them
VALUE_PARTS: tuple[int, ...]
LAGGING_PEAK: bool  # see `weighing.py`
FOLDED_HEADS: int  # see `Descriptor.in_boxes`
STAGED: bool  # the copy engine brings the tiles of a mask or bias
STAGED_IF_FULL: bool  # full tiles need them too

# For the scan
REVERSE: bool
STRICT: bool
MAX_BITS: float  # of a decay's exponent

# For keys and values in pages
PAGED: bool

# For jagged sequences
JAGGED: bool
PADDING_COUNTS: bool
PADDING: float  # `Jagged.padding`, in the unit of the maximum
TIGHT_QUERIES: bool
TIGHT_KEYS: bool
UNCUT_QUERIES: bool
UNCUT_KEYS: bool
ENTRY: int  # the number of fields in `arguments.Entry`, which follow
ENTRY_BATCH: int
ENTRY_FIRST: int
ENTRY_QUERY_START: int
ENTRY_USED: int
ENTRY_KEY_START: int
ENTRY_QUERIES: int
ENTRY_KEYS: int

# For the tile map
BOUNDED: bool  # the bounds of the mask's terms decide, so no pair is read
TERMS: int
SIDES_OF_TERMS: tuple[int, ...]
BY_CORNERS: bool  # the corners of a cell decide, as with a mask of blocks
BY_WORDS: bool  # the mask depends on nothing but a boolean matrix with aligned rows
LIVE_IF_TRUE: int
LIVE_IF_FALSE: int
MASKED_IF_TRUE: int
MASKED_IF_FALSE: int
GROUP: int
SHORT_LINE: int

# For the kernels for tangents
GATE_MOVES: bool  # whether the gate has a tangent
MOMENTS: int  # see `layout.Moment`
ROW_MEAN: int
ROW_DELTA: int
ROW_TDELTA: int

# For the kernels in 8 bits
FULL_LINEAR: bool  # `logit(...)` is the score itself
PARTIAL_LINEAR: bool
SLOPE: float  # the steepest of the logit by the score, or 0 if only `logit_slope` tells
