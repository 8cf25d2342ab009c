"""Prints formulas as C++ statements over one vector of queries, in a loop over keys."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from ...spec import algebra as al
from ...spec import linear
from ...spec.derivative import GATE_GRAD, LOGIT_GRAD
from ...spec.expr import HEAD, KEY, QUERY, SCORE, Expr, const, walk
from ..common.printer import ARITHMETIC, Statements, needs_int64

TEMPLATES = {
    **ARITHMETIC,
    "not": "{0} == 0",
    "where": "where({0}, {1}, {2})",
    "abs": "absolute({0})",
    **{op: f"{op}({{0}}, {{1}})" for op in ("maximum", "minimum")},
    **{op: f"{op}({{0}})" for op in ("to_float", "to_int", "exp", "log", "sqrt", "tanh", "sigmoid")},
}
FLOAT_TEMPLATES = {
    **dict.fromkeys(("maximum", "clamp_min"), "nan_maximum({0}, {1})"),
    "minimum": "nan_minimum({0}, {1})",
    "clamp": "nan_minimum(nan_maximum({0}, {1}), {2})",
    "mul": "rounded_product({0}, {1})",
}
TYPES = {
    torch.float32: "float",
    torch.float16: "Half",
    torch.bfloat16: "BFloat",
    torch.bool: "Flag",
    torch.uint8: "uint8_t",
    **{getattr(torch, f"int{bits}"): f"int{bits}_t" for bits in (8, 16, 32, 64)},
}
SCALARS = {"bool": "bool", "int": "int64_t"}
BY_KEY = KEY, SCORE, LOGIT_GRAD, GATE_GRAD


@dataclass(frozen=True)
class Slot:
    type: str
    rank: int
    start: int


@dataclass(frozen=True)
class Slots:
    """The layout of the int64 array `env`: a flag for a bad index, the tensors, the sums of gradients, and the sizes.

    A tensor is its address, then the size and stride of each axis. A sum has one more axis in front, for its copies.
    """

    tensors: tuple[Slot, ...]
    sums: tuple[Slot, ...]
    sizes: int
    wide: bool  # whether an offset may exceed 32 bits

    @staticmethod
    def pack(tensors: Sequence[Tensor], sums: Sequence[Tensor], sizes: Sequence[int]) -> tuple[Slots, list[int]]:
        env, slots, wide = [0], [], False
        for x in (*tensors, *sums):
            slots.append(Slot(TYPES.get(x.dtype, "double"), x.ndim, len(env)))
            axes = list(zip(x.shape, x.stride(), strict=True))
            env += [x.data_ptr(), *(n for axis in axes for n in axis)]
            wide |= any(n >= 2**31 for n in (*x.shape, sum(size * stride for size, stride in axes)))
        return Slots(tuple(slots[: len(tensors)]), tuple(slots[len(tensors) :]), len(env), wide), [*env, *sizes]


def key_axis(load: Expr) -> int | None:
    """The one axis on which a load moves with the key, if it moves by single steps."""
    axes = [n for n, index in enumerate(load.args) if index.uses(KEY)]
    return axes[0] if len(axes) == 1 and not al.sub(load.args[axes[0]], KEY).uses(KEY) else None


class Printer(Statements):
    """Floats are always vectors. Integers and conditions are scalars until they meet one.

    What does not change with the key goes to `before`. The loop counts `n` up to `count`, with the key `first + n`.
    """

    def __init__(self, slots: Slots, given: Mapping[Expr, str] | None = None, lanes: Expr = QUERY) -> None:
        super().__init__(given or {})
        self.slots, self.lanes = slots, lanes
        self.before: list[str] = []
        self.after: list[str] = []
        self._has_floats: dict[Expr, bool] = {}
        self.words: set[int] = set()  # of `env`; copied first, as the compiler cannot tell that no tile overlaps them

    def is_vector(self, x: Expr) -> bool:
        for y in walk(x, known=self._has_floats):
            self._has_floats[y] = y.kind == "float" or any(self._has_floats[arg] for arg in y.args)
        return x.uses(HEAD, self.lanes) or self._has_floats[x]

    def _in_loop(self, x: Expr) -> bool:
        return self.lanes is QUERY and x.uses(*BY_KEY)

    def _word(self, n: int) -> str:
        self.words.add(n)
        return f"env{n}"

    def _literal(self, x: Expr) -> str:
        if x.kind == "bool":
            return str(x.value).lower()
        if x.kind == "int":
            return f"int64_t({x.value % 2**64}ull)" if abs(x.value) >= 2**63 else f"int64_t({x.value})"
        value = al.round_to(x, "float32").value
        text = f"{value.hex()}f" if math.isfinite(value) else str(value).upper().replace("NAN", "INF - INF")
        return f"splat({text})"

    def _assign(self, x: Expr, name: str, text: str) -> None:
        declared = "auto" if self.is_vector(x) else SCALARS[x.kind]
        (self.lines if self._in_loop(x) else self.before).append(f"const {declared} {name} = {text};")

    def _compute(self, x: Expr) -> str:
        if x.op == "size":
            return self._word(self.slots.sizes + x.value)
        if x.op == "load":
            return self._load(x)
        if x.op == "round":
            return f"round_to_{x.value}({self(x.args[0])})"
        if x.op == "to_int" and x.args[0].kind == "int":
            return self(x.args[0])
        args = [self(arg) for arg in x.args]
        if any(arg.kind != "float" for arg in x.args) and self.is_vector(x):
            casts = {"bool": "as_mask", "int": "as_long" if needs_int64(x) else "as_int", "float": ""}
            if x.op == "to_float" and not self.is_vector(x.args[0]):
                casts["int"] = ""
            args = [f"{casts[arg.kind]}({text})" for arg, text in zip(x.args, args, strict=True)]
        template = FLOAT_TEMPLATES.get(x.op) if x.kind == "float" else None
        if x.op in ("floordiv", "mod") and x.args[1].is_const and x.args[1].value > 0 and linear.nonnegative(x.args[0]):
            template = "{0} / {1}" if x.op == "floordiv" else "{0} - {0} / {1} * {1}"
        return (template or TEMPLATES["maximum" if x.op == "clamp_min" else x.op]).format(*args)

    def _load(self, x: Expr) -> str:
        slot = self.slots.tensors[x.value]
        base = f"(const {slot.type}*){self._word(slot.start)}"
        if not any(map(self.is_vector, x.args)):
            address = f"{base} + {self._offset(x.args, slot.start)}"
            return f"*({address})" if x.kind == "int" else f"element({address})"
        if x.kind == "int" or self.lanes is KEY or key_axis(x) is None:
            return f"gather{'_integers' * (x.kind == 'int')}({base}, {self._offset(x.args, slot.start)})"
        rows, staged = self._rows(x, slot.start), f"staged{len(self.before)}"
        self.before.append(f"{'Float' if x.kind == 'float' else 'Mask'} {staged}[CELL];")
        self.before.append(f"read_columns({base}, {rows}, count, {staged});")
        return f"{staged}[n]"

    def _offset(self, index: Sequence[Expr], start: int) -> str:
        """An index that is out of range is noted in `stray`, and replaced by zero."""
        cast = "" if not any(map(self.is_vector, index)) else "as_long" if self.slots.wide else "as_int"
        terms = []
        for dim, position in enumerate(index):
            size, stride = (self._word(start + 2 * dim + n) for n in (1, 2))
            checked, name = f"inside({self(position)}, {size}, stray)", f"offset{len(self.before) + len(self.lines)}"
            lines = self.lines if self._in_loop(position) else self.before
            lines.append(f"const auto {name} = {cast}({checked}) * {cast}({stride});")
            terms.append(name)
        return f"({' + '.join(terms) or 'int64_t(0)'})"

    def _rows(self, load: Expr, start: int) -> str:
        """Where each lane's run of keys begins, and its stride. The function returns if one leaves the tensor."""
        axis = key_axis(load)
        assert axis is not None
        shift, size = al.sub(load.args[axis], KEY), self._word(start + 2 * axis + 1)
        corner = self._offset([const(0) if n == axis else x for n, x in enumerate(load.args)], start)
        begin, stride = f"(as_long({self(shift)}) + as_long(first))", self._word(start + 2 * axis + 2)
        self.before.append(f"inside({begin}, {size} - count + 1, stray);")
        self.before.append("if (!accept(stray, place.env)) return;")
        return f"as_long({corner}) + {begin} * as_long({stride}), {stride}"

    def add_to(self, slot: Slot, load: Expr, share: Expr) -> None:
        """The transpose of a load."""
        start, value = slot.start + 2, self(share)
        base = f"({slot.type}*){self._word(slot.start)} + place.chunk * {self._word(slot.start + 2)}"
        name = f"share{len(self.after)}"
        if key_axis(load) is not None:
            self.after.append(f"write_columns<true>({base}, {self._rows(load, start)}, count, {name}, 1, place.lanes);")
            self.before.append(f"Float {name}[CELL];")
            self.lines.append(f"{name}[n] = {value};")
            return
        offsets = f"as_long({self._offset(load.args, start)})"
        if load.uses(KEY):
            self.lines.append(f"scatter_add({base}, {offsets}, {value}, place.lanes);")
        else:
            self.before.append(f"Float {name} = {{}};")
            self.lines.append(f"{name} += {value};")
            self.after.append(f"scatter_add({base}, {offsets}, {name}, place.lanes);")
