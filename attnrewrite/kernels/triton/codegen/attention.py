"""Generates the part of the kernels that depends on the spec. The stubs in `skeleton/` list what that is."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from ....spec import AttentionSpec, masks
from ....spec import algebra as al
from ....spec.derivative import GATE_GRAD, LOGIT_GRAD, feels_delta, gradients
from ....spec.expr import BATCH, HEAD, KEY, QUERY, SCORE, TRUE, Expr, const, find
from ....spec.intervals import CORNERS
from ....spec.masks import matrix_loads
from ....spec.products import further_products
from ..arguments import Entry
from ..layout import ALIGNMENT, FOLDED_HEADS, PITCH, Moment, Statistic, widths
from ..loads import scalar_loads
from ..shapes import CELL, HEADER
from ..skipping.tiling import has_only_full_tiles, tiling_of
from ..skipping.walk import in_digits
from . import products
from .build import Source
from .eight_bits import masked_products
from .gains import with_one_gain
from .printer import LOAD_CASTS, Printer, Slots, TilePrinter, bounds_check
from .source import branch, define, digit_names, dropout_constants, module
from .tangents import TangentSlots, tangent_loads, tangent_of

FLOAT32_MAX = (2 - 2**-23) * 2**127
UNPACK = "b, h, i, j, inputs, loaded = pairs"
ENTRY_FIELDS = {f"ENTRY_{x.name}": x.value for x in Entry} | {"ENTRY": len(Entry)}


@dataclass(frozen=True)
class Variant:
    """Everything that the generated source depends on."""

    spec: AttentionSpec
    slots: Slots
    dim: int
    value_dim: int
    half: bool
    tf32: bool = False
    wide: bool = False
    interpreted: bool = False
    ptx: bool = True
    learned: tuple[int, ...] = ()
    owned: tuple[int, ...] = ()  # those of the learned slots whose elements each belong to one pair
    early: bool = False
    wide_atomics: bool = False  # whether a thread can add several floats at once
    cell: int = CELL
    gluon: bool = False
    across: Expr = KEY  # what the columns of its tiles are
    parts: tuple[tuple[int, ...], ...] = ((), ())  # of the features of keys and of values; see `products.py` of sm90
    staged: Expr | None = None  # a load whose tiles the copy engine brings
    product_dims: tuple[int, ...] = ()  # the features of each further product
    confined: bool = False  # what is not finite reaches only the pairs that the mask keeps; for the plain scheme
    exact_peak: bool = False  # it must not lag
    remainders: bool = False
    by_rows: bool = False  # see `Tile`
    tangent_slots: TangentSlots | None = None  # only for the kernels for tangents
    eight_bits: bool = False
    flags_by_row: bool = False  # see `Problem.only_if`


def _partial_score(spec: AttentionSpec) -> Expr:
    fills = tiling_of(spec).fills
    return fills.plain_score if fills.untouched is TRUE else masks.logit(spec)


def peak_is_in_bits(spec: AttentionSpec, half: bool) -> bool:
    """See `skeleton/softmax.py`."""
    fast = half and spec.softmax and masks.is_scale_or_cap(_partial_score(spec))
    return fast and not _is_capped(tiling_of(spec).fills.plain_score)


def attention_source(variant: Variant) -> Source:
    spec, tiling = variant.spec, tiling_of(variant.spec)
    plain_score = tiling.fills.plain_score
    scores = {"FULL": plain_score, "PARTIAL": _partial_score(spec)}
    fast = {kind: variant.half and spec.softmax and masks.is_scale_or_cap(x) for kind, x in scores.items()}
    fast["FULL"] &= fast["PARTIAL"] or tiling.revisits  # the two formulas disagree on huge scores, until a revisit
    in_bits, may_lag = peak_is_in_bits(spec, variant.half), variant.gluon and not variant.exact_peak
    dim_block, value_block = widths(variant.dim, variant.value_dim)
    padding = spec.jagged.padding if spec.jagged else None
    padding_peak = (padding or 0.0) / (math.log(2) if in_bits else 1.0)
    constants = {
        "JAGGED": bool(spec.jagged),
        "PAGED": bool(spec.pages),
        "PADDING_COUNTS": padding is not None,
        "PADDING": min(max(padding_peak, -FLOAT32_MAX), FLOAT32_MAX),
        **ENTRY_FIELDS,
        "SOFTMAX": spec.softmax,
        "APPROXIMATE_TANH": spec.bfloat16_scores and variant.ptx,
        "PTX": variant.ptx,
        "PEAK_IN_BITS": in_bits,
        "MARKS_HUGE_ROWS": in_bits and masks.factor(plain_score)[1] is SCORE and not tiling.revisits,
        "CONFINED": variant.confined,
        "FLAGS_BY_ROW": variant.flags_by_row,
        "REMAINDERS": variant.remainders,
        "GATED": spec.gate is not al.ONE,
        "ZERO_NAN_ROWS": spec.zero_nan_rows,
        **dropout_constants(spec.dropout),
        "DIM": variant.dim,
        "VALUE_DIM": variant.value_dim,
        "DIM_BLOCK": dim_block,
        "VALUE_BLOCK": value_block,
        "KEY_PARTS": variant.parts[0],
        "VALUE_PARTS": variant.parts[1],
        "FOLDED_HEADS": FOLDED_HEADS,
        "LAGGING_PEAK": may_lag and spec.softmax and spec.gate is al.ONE and not spec.dropout,
        "ALIGNMENT": ALIGNMENT,
        "PITCH": PITCH,
        "STATISTICS": len(Statistic),
        **{f"ROW_{x.name}": x.value for x in Statistic},
        "HEADER": HEADER,
        "EARLY": variant.early,
        "PRECISION": _precision(variant),
        "WARPS_BY_ROWS": variant.by_rows and variant.ptx,
        "MAPPED": tiling.mapped,
        "LIMITS_KEYS": bool(tiling.key_limit),
        "SORTED": tiling.has_fixed_map and not spec.jagged,
        "WIDE": variant.wide,
        "FULL_TILES": tiling.banded,
        "ONLY_FULL_TILES": has_only_full_tiles(spec),
        "REVISIT": tiling.revisits,
        "UNDERFLOW": masks.UNDERFLOW,
        "EXACT_DELTA": variant.half and spec.softmax and feels_delta(spec.score, variant.learned),
        "POOLED": _is_pooled(variant),
        "BATCH_SHARES_A_MATRIX": any(x.uses(HEAD) and not x.uses(BATCH) for x in matrix_loads(spec.score)),
        "PRODUCTS": len(variant.product_dims),
        "PRODUCT_FEATURES": sum(variant.product_dims),
    }
    has_gaps = bool(spec.jagged) or not all(x.fills_double_cells for x in tiling.walks or ())
    for name, length in zip(("EVEN_QUERIES", "EVEN_KEYS"), spec.hints.lengths or (1, 1), strict=True):
        constants[name] = length % (2 * CELL) == 0 and not has_gaps
    regroups = not spec.softmax and spec.bfloat16_scores  # without its gain, a gradient could overflow a float16
    logits = []
    for kind, score in scores.items():
        gain, rest = masks.factor(score) if fast[kind] else (1.0, score)
        constants |= {f"{kind}_FAST_EXP": fast[kind], f"{kind}_GAIN": gain}
        constants |= {f"{kind}_LINEAR": fast[kind] and rest is SCORE} if variant.eight_bits else {}
        logits.append(with_one_gain(rest) if regroups else rest)

    digits, formulas = digit_names(tiling.walks), [in_digits(x, tiling.walks) for x in spec.formulas]
    early = _token_conditions(spec.mask) if variant.gluon and not tiling.walks else []
    by_block = scalar_loads(spec) if variant.gluon else []
    formulas += [in_digits(x, tiling.walks) for x in tangent_loads(spec, variant.tangent_slots or ()).values()]
    loaded = [*digits, *early, *matrix_loads(*formulas)]
    brought = {x: f"columns.conditions[{n}]" for n, x in enumerate(early)}
    further = [x.formula for x in further_products(spec.score)]
    constants["SHARED_TILES"] = not any(x.uses(BATCH) for x in loaded)
    if staged := variant.staged:
        brought[staged] = f"(columns.staged{LOAD_CASTS[staged.kind]})"
    constants |= {"STAGED": bool(staged), "STAGED_IF_FULL": staged in find("load", scores["FULL"], spec.gate)}

    def printer(given: dict[Expr, str] | None = None) -> Printer:
        """By default for the formulas on a tile. Beside `early` conditions, unpacked comparisons would spill."""
        on_tile = {x: f"loaded[{n}]" for n, x in enumerate([*loaded, *further])}
        if variant.gluon and given is None and not early:
            return TilePrinter(variant.slots, variant.wide, on_tile, variant.across)
        return Printer(variant.slots, variant.wide, on_tile if given is None else given)

    def body(formula: Expr) -> list[str]:
        emit = printer()
        result = emit(in_digits(formula, tiling.walks))
        return [*emit.lines, f"result = {result}"]

    def function(signature: str, *formulas: Expr) -> str:
        """With two formulas, the first is for full tiles."""
        lines = branch("FULL", body(formulas[0]), body(formulas[-1]))
        return define(signature, [*[UNPACK] * ("pairs" in signature), *lines, "return result"])

    score_grads = [gradients(score, al.ONE, ())[SCORE] for score in (scores["FULL"], spec.score)]
    if regroups:
        slopes = [al.substitute(x, {LOGIT_GRAD: al.ONE}) for x in score_grads]
        score_grads = [with_one_gain(al.mul(LOGIT_GRAD, x)) for x in slopes]
    grad_gain = masks.factor(score_grads[0])[0] if regroups else _slope_at_zero(scores["FULL"])
    constants["GRAD_GAIN"] = grad_gain
    score_grads = [_divided(x, grad_gain) for x in score_grads]
    functions = [
        _load_tiles(loaded, by_block, printer(digits | brought)),
        function("keep(pairs)", spec.mask),
        function("gate(pairs)", spec.gate),
        function("logit(score, pairs, FULL: tl.constexpr)", *logits),
        function("score_grad(score, dlogit, pairs, FULL: tl.constexpr)", *score_grads),
        function("ceiling(score)", tiling.fills.ceiling),
        *_learned_grads(variant, printer),
        products.with_products(len(loaded), len(further)),
        *_product_functions(variant, printer),
    ]
    if variant.tangent_slots is not None:
        tangent = partial(tangent_of, spec=spec, slots=variant.tangent_slots)
        constants |= {"GATE_MOVES": tangent(spec.gate) is not al.ZERO, "MOMENTS": len(Moment)}
        constants |= {f"ROW_{x.name}": x.value for x in Moment}
        functions += _tangent_functions(variant, tangent, score_grads, function, printer())
    if variant.eight_bits:
        constants["SLOPE"] = abs(_slope_at_zero(plain_score, unknown=0.0))
        slope = al.substitute(gradients(plain_score, al.ONE, ())[SCORE], {LOGIT_GRAD: al.ONE})
        functions.append(function("logit_slope(score, pairs)", slope))
        lines = masked_products(in_digits(spec.mask, tiling.walks), printer())
        functions.append(define("masked_products(products, inside, pairs)", [UNPACK, *lines]))
    if spec.pages:
        emit = printer({})
        found = ", ".join(f"{emit(x)} + 0 * j" for x in spec.pages[:2])
        functions.append(define("find_in_pages(b, j, inputs)", [*emit.lines, f"return {found}"]))
    if tiling.key_limit:
        emit = printer({})
        bound = f"tl.minimum(tl.maximum({emit(tiling.key_limit.bound)}, -1), inputs.lengths.keys)"
        result = f"return tl.cast({bound}, tl.int32) + {int(tiling.key_limit.inclusive)}"
        functions.append(define("key_limit(b, inputs)", [*emit.lines, result]))
    if variant.gluon:
        functions.append(_tuple_of("token_conditions", early, printer({})))
        heads = [index for x in further_products(spec.score) for factor in x.factors for index in factor[1:3]]
        for name, indices in (("staged_corner", staged.args if staged else ()), ("factor_heads", heads)):
            functions.append(_tuple_of(name, indices, printer({}), "tl.cast({}, tl.int32)"))
    return module(constants, tiling.walks, functions, variant.cell, variant.gluon)


def _product_functions(variant: Variant, printer: Callable[[], Printer]) -> list[str]:
    """For the portable kernels. A factor's block is as wide as those of the keys, or 64 at least; see `widths`."""
    if variant.gluon or not variant.product_dims:
        return [f"{name} = None" for name in products.NAMES]
    pairs = zip(further_products(variant.spec.score), variant.product_dims, strict=True)
    sized = [products.Sized(x, dim, widths(dim, min(variant.dim, 64))[0]) for x, dim in pairs]
    shares = gradients(variant.spec.score, variant.spec.gate, variant.learned)
    return products.Writer(sized, variant.learned, printer).functions(shares, UNPACK)


def _tangent_functions(
    variant: Variant,
    tangent: Callable[[Expr], Expr],
    score_grads: list[Expr],
    function: Callable[..., str],
    emit: Printer,
) -> list[str]:
    """A full tile leaves out a bias that is zero there, but its tangent need not be."""
    spec, tiling = variant.spec, tiling_of(variant.spec)
    kinds = slice(1 if variant.tangent_slots else 0, None)
    logits, grads = (map(tangent, x[kinds]) for x in ([tiling.fills.plain_score, spec.score], score_grads))
    shares = (emit(in_digits(tangent(x), tiling.walks)) for x in learned_shares(variant).values())
    result = "".join(f"tl.where(allowed, {x}, 0.0), " for x in shares)
    given, lines = "score, tscore, dlogit, tdlogit", [UNPACK, *emit.lines, f"return {result or 0}"]
    return [
        function("gate_tangent(pairs)", tangent(spec.gate)),
        function("logit_tangent(score, tscore, pairs, FULL: tl.constexpr)", *logits),
        function(f"score_grad_tangent({given}, pairs, FULL: tl.constexpr)", *grads),
        define(f"share_tangents({given}, dgate, tdgate, allowed, pairs)", lines),
    ]


def _token_conditions(mask: Expr) -> list[Expr]:
    """The parts of a mask that compare what is loaded for each token, such as the ids of documents."""
    return [x for x in al.operands("and", mask) if find("load", x) and x.uses(QUERY, KEY) and not matrix_loads(x)]


def _is_capped(score: Expr) -> bool:
    """Whether a soft cap keeps the logits so small that the rounding of their logsumexp cannot show."""
    cap, rest = masks.factor(score)
    return rest.op == "tanh" and cap <= 2**10


def _precision(variant: Variant) -> str:
    """Three bfloat16 pieces hold a float32 exactly, so six products on tensor cores reach its precision.

    Triton refuses TF32 on most of AMD's GPUs, even for half precision, where it has no effect.
    """
    if (variant.half or variant.tf32) and variant.ptx:
        return "tf32"
    return "ieee" if variant.interpreted or variant.half else "bf16x6"


def learned_shares(variant: Variant) -> dict[Expr, Expr]:
    grads = gradients(variant.spec.score, variant.spec.gate, variant.learned)
    return {leaf: x for leaf, x in grads.items() if leaf.op == "load" and x is not al.ZERO}


def _is_pooled(variant: Variant) -> bool:
    """Whether the learned gradients follow from the sum of the logits' gradients over the batch."""
    shares = learned_shares(variant)
    return bool(shares) and not any(leaf.uses(BATCH) or x.uses(BATCH, SCORE, GATE_GRAD) for leaf, x in shares.items())


def _slope_at_zero(score: Expr, unknown: float = 1.0) -> float:
    """The scale. It is applied to the sums in float32: applied to each tile, it could make float16 underflow."""
    core = masks.split_bias(score)[0]
    if not masks.is_scale_or_cap(core):
        return unknown
    return al.substitute(gradients(core, al.ONE, ())[SCORE], {SCORE: al.ZERO, LOGIT_GRAD: al.ONE}).value


def _divided(x: Expr, divisor: float) -> Expr:
    gain, rest = masks.factor(x)
    return al.mul(rest, const(gain / divisor))


def _load_tiles(loads: Sequence[Expr], by_block: Sequence[Expr], emit: Printer) -> str:
    """Those `by_block` are scalars, read at the tile's first pair. A tile past the end reads the last block."""
    firsts = {axis: CORNERS[axis][0] for axis in (QUERY, KEY)}
    names = "".join(f"{emit(al.substitute(x, firsts) if x in by_block else x)}, " for x in loads)
    lines = ["i, j = rows.token, columns.token"]
    if by_block:
        lines.append("first_i = tl.minimum(rows.first, inputs.lengths.queries - 1)")
        lines.append("first_j = tl.minimum(columns.first, inputs.lengths.keys - 1)")
    return define("load_tiles(b, h, rows, columns, inputs)", [*lines, *emit.lines, f"return {names or 0}"])


def _tuple_of(name: str, formulas: Sequence[Expr], emit: Printer, form: str = "{}") -> str:
    results = "".join(f"{form.format(emit(x))}, " for x in formulas)
    return define(f"{name}(b, h, i, j, inputs)", [*emit.lines, f"return {results or 0}"])


def _learned_grads(variant: Variant, printer: Callable[[], Printer]) -> list[str]:
    """Each tile sums over the axes that a load does not use, and adds the rest atomically unless it owns them."""
    finding, adding, shares = printer(), printer(), ""
    for n, (leaf, formula) in enumerate(learned_shares(variant).items()):
        leaf, formula = (in_digits(x, tiling_of(variant.spec).walks) for x in (leaf, formula))
        shares, share = f"{shares}tl.where(allowed, {finding(formula)}, 0.0), ", f"shares[{n}]"
        if leaf.uses(QUERY) != leaf.uses(KEY):
            share = f"tl.sum({share}, {int(leaf.uses(QUERY))}, keep_dims=True)"
        elif not leaf.uses(QUERY):
            share = f"tl.sum({share})"
        pointer = adding.address(leaf, f"sums[{variant.learned.index(leaf.value)}]")
        if not (variant.wide_atomics or leaf.value in variant.owned):
            pointer = f"one_by_one({pointer})"
        inside = "allowed" if leaf.uses(QUERY) and leaf.uses(KEY) else bounds_check(leaf) or "None"
        write = "tl.store({}, {}, {})" if leaf.value in variant.owned else 'tl.atomic_add({}, {}, {}, sem="relaxed")'
        adding.lines.append(write.format(pointer, share, inside))
    both = "add_shares(find_shares(score, dlogit, dgate, allowed, pairs), allowed, pairs, sums)"
    return [
        define("find_shares(score, dlogit, dgate, allowed, pairs)", [UNPACK, *finding.lines, f"return {shares or 0}"]),
        define("add_shares(shares, allowed, pairs, sums)", [UNPACK, *adding.lines]),
        define("add_learned_grads(score, dlogit, dgate, allowed, pairs, sums)", [both]),
    ]
