"""Prints formulas as Triton statements."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

from ....spec import algebra as al
from ....spec import linear
from ....spec.expr import KEY, QUERY, SCORE, Expr, const
from ...common.printer import ARITHMETIC, Statements, needs_int64
from ..loads import is_aligned_key

TEMPLATES = {
    **ARITHMETIC,
    "not": "~{0}",
    "where": "tl.where({0}, {1}, {2})",
    "maximum": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "clamp_min": "tl.maximum({0}, {1}, tl.PropagateNan.ALL)",
    "minimum": "tl.minimum({0}, {1}, tl.PropagateNan.ALL)",
    "clamp": "tl.minimum(tl.maximum({0}, {1}, tl.PropagateNan.ALL), {2}, tl.PropagateNan.ALL)",
    "to_float": "tl.cast({0}, tl.float32)",
    "to_int": "tl.cast({0}, tl.int64)",
    "tanh": "tanh({0})",
    **{op: f"tl.{op}({{0}})" for op in ("abs", "exp", "log", "sqrt")},
}
NATURAL_TEMPLATES = {"floordiv": "{0} // {1}", "mod": "{0} % {1}"}  # Triton's operators round towards zero
INT_TEMPLATES = {"maximum": "tl.maximum({0}, {1})", "minimum": "tl.minimum({0}, {1})"}
NARROW = 2**30
REGISTER_BITS = 0b111001  # of a column in the result of a Hopper product. The two others follow from the lane
LOAD_CASTS = {"bool": " != 0", "int": ".to(tl.int64)", "float": ".to(tl.float32)"}


@dataclass(frozen=True)
class Slots:
    """What generated code must know of each captured tensor."""

    chunks: tuple[tuple[int, int] | None, ...] = ()  # see `layout.chunk_of`

    def run_of_keys(self, load: Expr) -> int:
        """How many keys a load may take at once, even past the last one. Kernels ignore what it finds there."""
        dim, elements = self.chunks[load.value] or (None, 1)
        by_key = [(n, is_aligned_key(x)) for n, x in enumerate(load.args) if x.uses(KEY)]
        return elements if by_key == [(dim, True)] else 1


class Printer(Statements):
    def __init__(self, slots: Slots, wide: bool, given: Mapping[Expr, str], streaming: bool = False) -> None:
        """`streaming` loads leave the cache to others."""
        super().__init__(given)
        self.slots, self.wide = slots, wide
        self.policy = ', eviction_policy="evict_first"' if streaming else ""

    def _literal(self, x: Expr) -> str:
        if x.kind == "bool":
            return f"truth({int(x.value)})"
        if x.kind == "int":
            return f"({x.value})" if x.value < 0 else str(x.value)
        value = al.round_to(x, "float32").value  # Triton gives float64 to a literal outside the normal range
        if not math.isfinite(value):
            return f'float("{value}")'
        value = 0.0 if abs(value) < 2.0**-126 else value
        return f"({value!r})" if value < 0 else repr(value)

    def _assign(self, x: Expr, name: str, text: str) -> None:
        self.lines.append(f"{name} = {text}")

    def _compute(self, x: Expr) -> str:
        if x.op == "size":
            return f"inputs.sizes[{x.value}]"
        if x.op == "load":
            pointer, inside = self.address(x), bounds_check(x, self.slots.run_of_keys(x))
            return f"tl.load({pointer}{f', {inside}, 0' if inside else ''}{self.policy}){LOAD_CASTS[x.kind]}"
        if x.op == "to_float" and (
            halves := linear.by_side(x.args[0], 2**24)
        ):  # converts a row and a column, and not a tile
            return " + ".join(f"tl.cast({self(half)}, tl.float32)" for half in halves)
        if x.op in ("le", "eq") and x.args[1] is const(0) and (halves := linear.by_side(x.args[0], 2**30)):
            return self._comparison(x, self(halves[0]), self(al.neg(halves[1])))
        if x.op in ("lt", "le", "eq") and (wide := _only_wide_leaf(x)):
            return self._comparison(x, *(self._narrowed(side, wide) for side in x.args))
        if x.op == "sigmoid":  # the factor joins the scale of the scores
            return f"sigmoid_of_bits({self(al.mul(x.args[0], const(-1 / math.log(2))))})"
        args = [self(arg) for arg in x.args]
        if x.op == "round" and x.value == "bfloat16":
            return f"rounded_to_bfloat16({args[0]})"
        if x.op == "round":
            return f"{args[0]}.to(tl.{x.value}).to(tl.float32)"
        template = TEMPLATES[x.op]
        if x.kind == "int" and x.op != "to_int":
            template = INT_TEMPLATES.get(x.op, template)
            if linear.nonnegative(x.args[0]) if x.op in NATURAL_TEMPLATES else False:
                template = NATURAL_TEMPLATES[x.op]
        integers = [n for n, arg in enumerate(x.args) if arg.kind == "int"]
        if integers and x.op != "to_int" and needs_int64(x):
            for n in integers:
                args[n] = f"tl.cast({args[n]}, tl.int64)"
        return self._comparison(x, *args) if x.op in ("lt", "le", "eq") else template.format(*args)

    def _comparison(self, x: Expr, left: str, right: str) -> str:
        return TEMPLATES[x.op].format(left, right)

    def _narrowed(self, x: Expr, wide: Expr) -> str:
        """In 32 bits. Clamped, the `wide` leaf keeps its order with all the others."""
        if x is wide:
            return f"tl.cast(tl.minimum(tl.maximum({self(x)}, {-NARROW}), {NARROW}), tl.int32)"
        if x.op in INT_TEMPLATES:
            return INT_TEMPLATES[x.op].format(*(self._narrowed(arg, wide) for arg in x.args))
        return self(x)

    def address(self, load: Expr, tensor: str = "") -> str:
        """The pointer for a load. `tensor` names a `Strided` to take the place of the captured one."""
        tensor, terms = tensor or f"inputs.tensors[{load.value}]", []
        for dim, index in enumerate(load.args):
            if not (index.is_const and index.value == 0):
                position = f"tl.cast({self(index)}, tl.int64)" if self.wide else self(index)
                terms.append(f"{position} * {tensor}.strides[{dim}]")
        return f"{tensor}.pointer + ({' + '.join(terms) or 0})"


class TilePrinter(Printer):
    """For Hopper's wide tiles. It keeps the compiler from packing comparisons; see `compare` in the skeleton.

    The token that runs `across` a tile is split into the bits that each register has for good, and the others, which a
    thread's registers share. Then an instruction takes the first as a constant, and no column needs its own token.
    """

    def __init__(self, slots: Slots, wide: bool, given: Mapping[Expr, str], across: Expr) -> None:
        super().__init__(slots, wide, given)
        self.across = across

    def _compute(self, x: Expr) -> str:
        if x.op == "to_float" and (split := self._split(x.args[0], 2**24)):
            return "tl.cast({}, tl.float32) + tl.cast({}, tl.float32)".format(*split)
        if x.op in ("le", "eq") and x.args[1] is const(0) and (split := self._split(x.args[0], 2**29)):
            return self._comparison(x, split[0], f"-({split[1]})")
        return super()._compute(x)

    def _split(self, x: Expr, largest: int) -> tuple[str, str] | None:
        """A sum as its constant in each register, and the rest."""
        weight = linear.terms(x).get(self.across) if x.kind == "int" else None
        if weight not in (1, -1) or max(map(abs, linear.magnitudes(x))) > largest:
            return None
        if (rest := al.sub(x, al.mul(self.across, const(weight)))).uses(self.across):
            return None
        token = self(self.across)
        return f"({token} & {REGISTER_BITS}) * {weight}", f"({token} & {~REGISTER_BITS}) * {weight} + {self(rest)}"

    def _comparison(self, x: Expr, left: str, right: str) -> str:
        if x.args[0].kind == "bool" or not x.uses(QUERY, KEY, SCORE):
            return super()._comparison(x, left, right)
        return f'compare("{x.op}", {left}, {right})'


def _only_wide_leaf(comparison: Expr) -> Expr | None:
    """For `min(j, length) < min(i, length)`, which has one minimum or maximum on each side, the 64-bit `length`."""
    if not all(x.kind == "int" and x.op in INT_TEMPLATES for x in comparison.args):
        return None
    leaves = {leaf for side in comparison.args for leaf in side.args}
    wide = [x for x in leaves if max(map(abs, linear.magnitudes(x))) > NARROW // 2]
    return wide[0] if len(wide) == 1 and not any(x.op in INT_TEMPLATES for x in leaves) else None


def bounds_check(load: Expr, run: int = 1) -> str:
    """Tiles reach past the last query and key, and a load must not, beyond finishing an aligned `run` of keys."""
    keys = "inputs.lengths.keys" if run == 1 else f"tl.cdiv(inputs.lengths.keys, {run}) * {run}"
    checks = {QUERY: "(i < inputs.lengths.queries)", KEY: f"(j < {keys})"}
    return " & ".join(text for axis, text in checks.items() if load.uses(axis))
