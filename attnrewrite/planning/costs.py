"""Estimates a site's time on an H100, as written and on each kernel, from its operations and bytes.

The estimates only have to tell a clear loss from a gain. Their rates are fitted to the times that
`python -m benchmarks.random_sites` gives for the seeds below 320, so other seeds check the decisions.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace

from torch import Tensor

from ..compat.dynamo import is_compiling_a_frame
from ..compat.symbols import always, guard, hint, is_static, must_stay_dynamic
from ..kernels.common.reach import reached_share
from ..kernels.scan import fused
from ..kernels.scan.chunks import MAX_CHUNKS_AT_ONCE, chunk_size
from ..kernels.scan.form import LinearForm, Side, read_linear_form
from ..kernels.sdpa.gpu import EFFICIENT_WITH_WIDE_HEADS
from ..kernels.triton.device import uses_tf32
from ..kernels.triton.layout import MAX_TILE_WIDTH
from ..runtime.provider import TOO_MANY_SCORES, has_backward, learned_slots, typical_length
from ..runtime.speeds import Pace, Speed
from ..spec import AttentionSpec, Operands, Original, masks
from ..spec.evaluate import stored_like_scores
from ..spec.expr import KEY, POSITION, QUERY, SCORE, TRUE, Expr, find, is_pairwise
from ..spec.products import FurtherProduct, further_products

BYTES_PER_SECOND = 2e12  # from a cold cache, as short kernels reach it
MULTIPROCESSORS, SIDE = 132, 64  # the latter of a tile

# A fused kernel
STEPS_AROUND_A_BLOCK = 1.0  # what its start and end cost, in tiles
ALONE = 1.5  # how much longer a tile takes if no other block fills its waits
LIVE_BY_DATA = 0.75  # a guess at the share that a mask which is read as data leaves
LIVE_IN_A_CACHE = 0.5  # the same for a single query: while it fills, a KV cache is on average half full
UPGRADE = 8e-6  # seconds that a pass must save beside SDPA, for its time on the host

# The Triton kernel of a scan, in seconds. They are fitted to `python -m benchmarks.scans`.
FUSED_SCAN_START, FUSED_SCAN_FOR_A_FEATURE = 22e-6, 1.7e-12
FUSED_SCANS_IN_TRAINING = 3.6

# Any other scan. These are reasoned from Inductor's code, and checked by the same benchmark.
SECONDS_FOR_A_KEY_IN_FLOAT32 = 25e-9  # in a product over all keys of few heads; fixed lengths are cut into segments
STREAMED_BYTES_PER_SECOND = 2.6e12  # as each step finds a part of its input in the cache
LAUNCHES_IN_CHUNKS, LAUNCHES_AT_ONCE = 12, 7
SCAN_LAUNCH = 2e-6

# The code as written
LAUNCH = 4e-6  # seconds for each kernel
PRODUCT_TERAFLOPS = {"half": 450, "tf32": 250, "float32": 38}
WIDE_PRODUCTS = 1.5  # how much faster they are with wide heads
SECONDS_FOR_A_KEY = 3e-9  # in a product with too few rows to fill the GPU
FEW_QUERIES = 1.3  # how much longer the products take to read the keys and values for them
SECONDS_FOR_A_LOOKUP = 2e-10
PASSES_OVER_SCORES, PASSES_OVER_A_MASK = 2, 2  # between the products, and ahead of SDPA
PASSES_BY_DISTANCE = 3, 15  # over as many numbers as the scores, to put such a product in place; and in training
SECONDS_TO_SCATTER = 3e-11  # a pair's gradient, back through a gather: 2e-11 if few pairs meet, and up to 8e-10
SHARE_OF_A_ROW_SUM = 1 / 3  # it shares its scores with another site, and both must pay for themselves
TRAINING = 2.6  # times the forward pass
MASKED_SDPA = {
    "half": Speed(Pace(190, 0.9), Pace(160, 2.5, microseconds=2)),
    **dict.fromkeys(("tf32", "float32"), Speed(Pace(36), Pace(28))),
}


@dataclass(frozen=True)
class ProductWork:
    """A further product in the scores."""

    features: int
    by_distance: bool
    elements: int  # of its factors

    @staticmethod
    def of(product: FurtherProduct, operands: Operands, queries: int, keys: int) -> ProductWork:
        shapes = [[hint(n) for n in operands.tensors[x.slot].shape] for x in product.factors]
        rows = [{QUERY: queries, KEY: keys}.get(x.row, queries + keys) for x in product.factors]
        elements = sum(batch * heads * n * dim for (batch, heads, _, dim), n in zip(shapes, rows, strict=True))
        return ProductWork(product.features(operands.tensors), bool(product.by_distance), elements)


@dataclass(frozen=True)
class Work:
    """One call of a site."""

    heads: int  # in the whole batch
    queries: int
    keys: int
    dim: int
    value_dim: int
    group: int  # query heads for each key head
    itemsize: int
    precision: str
    live: float  # the share of the pairs that a kernel which skips tiles visits, as far as formulas show
    loaded_bytes: int  # of masks and biases that vary with both the batch and the head, and so miss the cache
    trains: bool
    looked_up: int  # elements of biases that come from learned tables, whose gradients PyTorch adds one by one
    as_a_bias: int  # elements of all masks and biases as the one tensor that SDPA takes, and of its gradient
    products: tuple[ProductWork, ...] = ()  # the further ones
    gathers: int = 0  # see `Hints`
    bare: bool = False  # whether nothing at all stands between the products
    sums_rows: bool = False  # whether it only sums weights that have no softmax

    @staticmethod
    def of(spec: AttentionSpec, operands: Operands, original: Original) -> Work:
        """A length that varies counts as long, but for SDPA with few queries, where the host's time would tell."""
        q, k, v = operands[:3]
        batch, heads, *lengths = map(hint, extents := operands.extents)
        sizes = tuple(map(hint, operands.sizes))
        live = 1.0 if None in sizes else reached_share(masks.live(spec), *lengths, SIDE, sizes)
        if find("load", masks.split_band(masks.live(spec))[1]):
            live *= LIVE_IN_A_CACHE if lengths[0] == 1 else LIVE_BY_DATA
        queries, keys = map(typical_length, extents[2:])
        keys = lengths[1] if original == "sdpa" and queries < SIDE else keys
        loaded = sum(x.itemsize for x in stored_like_scores(spec, operands)) * batch * heads * queries * keys
        shape = batch * heads, queries, keys, hint(q.size(3)), hint(v.size(3)), heads // hint(k.size(1))

        def elements(*formulas: Expr) -> int:
            axes = zip(POSITION, (batch, heads, queries, keys), strict=True)
            return math.prod(n for axis, n in axes if any(x.uses(axis) for x in formulas))

        learned = [x for x in masks.matrix_loads(*spec.formulas) if x.value in learned_slots(operands)]
        looked_up = sum(elements(x) for x in learned if any(map(is_pairwise, x.args)))
        as_a_bias = elements(*spec.formulas) + bool(learned) * elements(*POSITION)
        products = tuple(ProductWork.of(x, operands, queries, keys) for x in further_products(spec.score))
        work = Work(*shape, q.itemsize, _precision(q), live, loaded, has_backward(operands), looked_up, as_a_bias)
        bare = not (spec.softmax or spec.dropout) and spec.score is SCORE and spec.mask is TRUE
        sums_rows = not spec.softmax and work.value_dim == 1
        return replace(work, products=products, gathers=spec.hints.gathers, bare=bare, sums_rows=sums_rows)

    @property
    def decodes(self) -> bool:
        return self.queries < SIDE and not self.trains

    @property
    def is_wide(self) -> bool:
        return self.precision == "half" and max(self.dim, self.value_dim) > MAX_TILE_WIDTH

    @property
    def pairs(self) -> int:
        return self.heads * self.queries * self.keys


def _precision(q: Tensor) -> str:
    return "half" if q.itemsize == 2 else "tf32" if uses_tf32() else "float32"


def fits_in_memory(operands: Operands) -> bool:
    """Whether the scores do in every call. Where a longer call can be compiled again, a guard sees to that."""
    fits = math.prod(operands.extents) < TOO_MANY_SCORES
    may_guard = is_compiling_a_frame() and not any(must_stay_dynamic(n) for n in operands.extents if not is_static(n))
    return guard(fits) if may_guard else always(fits)


def gain(work: Work, original: Original, seconds: float) -> float | None:
    """The time of the code as written, over that of a kernel. None if it is not known."""
    if original not in ("matrix", "sdpa"):
        return None
    before = (_as_a_matrix if original == "matrix" else _as_an_sdpa_call)(work) + work.looked_up * SECONDS_FOR_A_LOOKUP
    before += storing_products(work) + _reading_products(work)
    before *= SHARE_OF_A_ROW_SUM if work.sums_rows else 1
    return before / (seconds + UPGRADE * (1 + work.trains) * (original == "sdpa"))


def storing_products(work: Work) -> float:
    """The seconds for which the code as written makes a bias of its further products."""
    seconds, rate = (
        work.trains * work.gathers * work.pairs * SECONDS_TO_SCATTER,
        PRODUCT_TERAFLOPS[work.precision] * 1e12,
    )
    times = TRAINING if work.trains else 1
    for x in work.products:
        passes, width = (PASSES_BY_DISTANCE[work.trains], 2) if x.by_distance else (times, 1)
        moving = (passes * work.pairs + times * x.elements) * work.itemsize / BYTES_PER_SECOND
        seconds += max(times * 2 * work.pairs * x.features * width / rate, moving) + times * width * LAUNCH
    return seconds


def _reading_products(work: Work) -> float:
    return bool(work.products) * work.pairs * work.itemsize / BYTES_PER_SECOND * (1 + work.trains)


def _as_an_sdpa_call(work: Work) -> float:
    """PyTorch first makes an aligned bias of the mask. cuDNN splits a single query's keys, unless they are repeated."""
    making = LAUNCH + PASSES_OVER_A_MASK * work.as_a_bias * work.itemsize / BYTES_PER_SECOND
    speed = EFFICIENT_WITH_WIDE_HEADS if work.is_wide else MASKED_SDPA[work.precision]
    splits = work.queries == work.group == 1 and work.precision == "half" and not work.is_wide
    return on_a_kernel(work, speed._replace(splits_keys=splits), skips=False) + making


def _as_a_matrix(work: Work) -> float:
    """With the steps between the products in one kernel, as under Inductor. Shared heads are copied out."""
    scores, rate = work.pairs * work.itemsize, PRODUCT_TERAFLOPS[work.precision] * 1e12
    rate *= WIDE_PRODUCTS if work.is_wide else 1
    tokens = work.heads * (work.queries + work.keys) * (work.dim + work.value_dim) * work.itemsize
    copies = (work.group > 1) * work.heads * work.keys * (work.dim + work.value_dim) * work.itemsize
    products = max(2 * work.pairs * (work.dim + work.value_dim) / rate, (2 * scores + tokens) / BYTES_PER_SECOND)
    products *= FEW_QUERIES if work.queries < SIDE else 1
    blocks = work.heads * math.ceil(work.queries / SIDE)
    products = max(products, work.keys * SECONDS_FOR_A_KEY * (blocks < MULTIPROCESSORS))
    between = (PASSES_OVER_SCORES * scores * (not work.bare) + work.loaded_bytes + copies) / BYTES_PER_SECOND
    return (products + between + (3 - work.bare + bool(copies)) * LAUNCH) * (TRAINING if work.trains else 1)


def on_a_scan(work: Work, spec: AttentionSpec, operands: Operands) -> float:
    """In seconds."""
    form = read_linear_form(spec)
    assert isinstance(form, LinearForm)
    return _on_the_fused_scan(work) if fused.takes(form, operands) else _in_steps(work, form, spec, operands)


def _on_the_fused_scan(work: Work) -> float:
    features = work.heads * work.keys * (max(work.dim, SIDE) + max(work.value_dim, SIDE))
    one_scan = FUSED_SCAN_START + features * FUSED_SCAN_FOR_A_FEATURE * max(1, work.dim / 128)
    return one_scan * (FUSED_SCANS_IN_TRAINING if work.trains else 1)


def _in_steps(work: Work, form: LinearForm, spec: AttentionSpec, operands: Operands) -> float:
    """Those are short products and elementwise passes in float32. Under TF32, each product takes three."""
    dim, value_dim, width = work.dim, work.value_dim, work.dim + work.value_dim
    if form.shift:
        tokens, chunk, launches = work.keys, chunk_size(dim, value_dim), LAUNCHES_IN_CHUNKS
        is_whole = bool(spec.hints.lengths) and tokens % chunk == 0
        copies = not (is_whole and work.group == 1 and hint(operands.q.stride(2)) == dim)
        passes_over_states = 4 if is_whole and tokens <= chunk * MAX_CHUNKS_AT_ONCE else 7
        moved = (4 + 2 * bool(form.decay) + 4 * copies) * dim + (7 + 2 * copies) * value_dim
        moved += 4 * chunk + passes_over_states * dim * value_dim // chunk
        multiplied, alone = chunk * width + 2 * dim * value_dim, 0.0
    else:
        tokens, launches = (work.queries + work.keys) // 2, LAUNCHES_AT_ONCE + (spec.score is not SCORE)
        moved, multiplied = (
            2 * width + sum(2 * n for n, x in ((dim, form.key), (value_dim, form.query)) if x != Side()),
            2 * dim * value_dim,
        )
        alone = work.keys * SECONDS_FOR_A_KEY_IN_FLOAT32 * (work.heads < MULTIPROCESSORS and not spec.hints.lengths)
    precision, passes = ("tf32", 3) if uses_tf32() else ("float32", 1)
    moving = (passes * moved + 3 * width * (operands.q.itemsize == 2)) * 4 / STREAMED_BYTES_PER_SECOND
    for_a_token = moving + 2 * passes * multiplied / (PRODUCT_TERAFLOPS[precision] * 1e12)
    return (work.heads * tokens * for_a_token + alone + launches * SCAN_LAUNCH) * (TRAINING if work.trains else 1)


def on_a_kernel(work: Work, speed: Speed, skips: bool) -> float:
    """In seconds. A block of rows goes through the tiles of the other side one by one."""
    dim, value_dim = work.dim + speed.more_features, work.value_dim
    live, packed = work.live if skips else 1.0, work.group if speed.splits_keys and speed.packs_heads else 1
    tokens = work.heads * (work.queries + work.keys * min(1.0, live * work.queries) / work.group)
    factors = sum(x.elements for x in work.products) * work.itemsize * min(1.0, live * work.queries)
    moving = (tokens * (work.dim + work.value_dim) * work.itemsize + work.loaded_bytes * live) / BYTES_PER_SECOND
    moving += factors / BYTES_PER_SECOND

    def kernel(pace: Pace, features: int, blocks: float, tiles: int, spreads: bool = False) -> float:
        for_a_pair = max(2 * features / pace.teraflops, pace.picoseconds) + pace.more_picoseconds
        for_a_tile, steps = for_a_pair * SIDE**2 * 1e-12, tiles * live + STEPS_AROUND_A_BLOCK
        longest = min(tiles, 2 * tiles * live) + STEPS_AROUND_A_BLOCK
        alone = 0.0 if spreads else longest * for_a_tile * MULTIPROCESSORS * ALONE
        return max(blocks * steps * for_a_tile, alone, moving)

    down, across = (math.ceil(n / SIDE) for n in (work.queries, work.keys))
    blocks = work.heads / packed * math.ceil(work.queries * packed / SIDE)
    seconds = kernel(speed.forward, dim + value_dim, blocks, across, speed.splits_keys)
    if work.trains:  # half of its work goes by blocks of queries, and half by blocks of keys
        sides = (work.heads * down, across), (work.heads / work.group * across, down * work.group)
        seconds += sum(kernel(speed.backward, 3 * dim + 2 * value_dim, *x) + moving for x in sides) / 2
    return seconds + 1e-6 * (speed.forward.microseconds + work.trains * speed.backward.microseconds)
