"""Reasons about index arithmetic on the offsets of jagged sequences. Kernels check that the offsets are valid."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.calls import example
from ...compat.fakes import is_plain
from ...spec import algebra as al
from ...spec import linear
from ...spec.expr import BATCH, FALSE, KEY, QUERY, Expr, const, digit, find, var
from ...spec.jagged import MAX_TOKENS
from ..lifting import indexing, pointwise
from ..lifting.coords import Coord, Sizes, join
from ..lifting.digits import Index, is_one, same
from ..lifting.lift import Lifter

# Of sequence `b`. `CUT` is its length after padding has cut it off, and `TOKEN` one of its tokens among all.
START, LENGTH, CUT, TOKEN = (digit(BATCH, n, MAX_TOKENS) for n in range(4))
END, ONE = al.add(START, LENGTH), const(1)
MAX_ANCESTORS = 48


@dataclass(frozen=True)
class Offsets:
    node: fx.Node
    ends: fx.Node | None = None  # if the graph holds `node[1:]` and `node.diff()` as the sources of `node`
    lengths: fx.Node | None = None


def read_offsets(program: Program, node: fx.Node, reader: fx.Node) -> Offsets:
    node = _uncast(program, node)
    edited = program.writers(node)
    if not edited and calls.name_of(node) == "asynchronous_complete_cumsum":
        return Offsets(node, None, _unedited(program, node.all_input_nodes[0]))
    tail = _written_after_a_zero(program, node, reader) if edited else _after_a_zero(program, node)
    ends = tail and _unedited(program, tail)
    summed = ends and calls.is_aten(ends) and calls.name_of(ends) == "cumsum"
    return Offsets(node, ends, _unedited(program, ends.all_input_nodes[0]) if ends and summed else None)


def possible_offsets(program: Program, index: fx.Node, batch: Any) -> Iterator[Offsets]:
    """What an index may have been computed from. Running sums without their leading zero get one."""
    seen = [program.lower(index)]
    for node in seen:
        if _is_integers(example(node)) and example(node).ndim == 1 and same(example(node).size(0), batch + 1):
            yield read_offsets(program, node, index)
        elif calls.is_aten(node) and calls.name_of(node) == "cumsum" and example(node).ndim == 1:
            if _is_integers(example(node)) and same(example(node).size(0), batch) and not program.writers(node):
                yield read_offsets(program, _with_a_zero(program, node), index)
        elif len(seen) < MAX_ANCESTORS:
            inputs = (program.lower(x) for x in node.all_input_nodes if is_plain(example(x)))
            seen += [x for x in inputs if x not in seen]


def _with_a_zero(program: Program, ends: fx.Node) -> fx.Node:
    pad = torch.ops.aten.pad.default
    for user in map(program.lower, list(ends.users)):
        if _after_a_zero(program, user) and not program.writers(user):
            return user
    with program.tracing(ends):
        value = pad(example(ends), [1, 0])
    return program.insert(pad, (ends, [1, 0]), {}, value, ends.next)


def _is_integers(value: Any) -> bool:
    return is_plain(value) and value.dtype in (torch.int32, torch.int64)


def _uncast(program: Program, node: fx.Node) -> fx.Node:
    node = program.lower(node)
    if calls.is_aten(node) and (pointwise.is_cast(node) or calls.name_of(node) == "contiguous"):
        source = calls.arguments(node)["input"]
        unedited = not program.writers(source, after=node) and not program.writers(node, after=node)
        if _is_integers(example(node)) and _is_integers(example(source)) and unedited:
            return _uncast(program, source) if example(source).device == example(node).device else node
    return node


def _unedited(program: Program, node: fx.Node) -> fx.Node | None:
    node = _uncast(program, node)
    return node if _is_integers(example(node)) and not program.writers(node) else None


def _after_a_zero(program: Program, node: fx.Node) -> fx.Node | None:
    """`x` for `F.pad(x, (1, 0))` or `cat([zero, x])`."""
    name, named = calls.name_of(node), calls.arguments(node) if calls.is_aten(node) else None
    if named and name in ("pad", "constant_pad_nd"):
        fits = list(named["pad"]) == [1, 0] and named.get("mode", "constant") == "constant" and not named["value"]
        return named["input"] if fits else None
    if named and name in ("cat", "concat", "concatenate") and len(named["tensors"]) == 2:
        head, tail = named["tensors"]
        zero = Lifter(program, node, Sizes(), {}).lift(head, node, ((),)) if example(head).shape == (1,) else None
        return tail if zero is const(0) else None
    return None


def _written_after_a_zero(program: Program, node: fx.Node, reader: fx.Node) -> fx.Node | None:
    """The vector in `node = zeros(n + 1); node[1:] = vector`, if nothing else ever writes the node."""
    writers = program.writers(node)
    if calls.name_of(node) not in ("zeros", "new_zeros") or len(writers) != 1 or not writers[0] < reader:
        return None
    program.expand(writers[0])
    writers = program.writers(node)
    if len(writers) != 1 or writers[0].target is not torch.ops.aten.copy_.default:
        return None
    target, source = (calls.arguments(writers[0])[name] for name in ("input", "src"))
    part, count = example(target), example(node).size(0) - 1
    if not all(is_plain(x) and x.ndim == 1 and same(x.size(0), count) for x in (part, example(source))):
        return None
    return source if is_one(part.storage_offset()) and is_one(part.stride(0)) else None


class OffsetLifter(Lifter):
    """Lifts `offsets[b]` to `START` and `offsets[b + 1]` to `END`. These formulas serve proofs, never a kernel."""

    def __init__(
        self, program: Program, site: fx.Node, sizes: Sizes, offsets: Offsets, tokens: Any, limit: Any
    ) -> None:
        self.batch = example(offsets.node).size(0) - 1
        super().__init__(program, site, sizes, {BATCH: sizes(self.batch)})
        self.offsets, self.tokens, self.limit = offsets, tokens, sizes(limit)
        self.b = const(0) if is_one(self.batch) else BATCH

    def lift(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr:
        return self._known_part(node, reader, index) or super().lift(node, reader, index)

    def number(self, argument: Any) -> Expr:
        """Dynamo may have two symbols for the count of tokens; formulas use one."""
        value = example(argument)
        if isinstance(value, torch.SymInt):
            argument = next((n for n in (self.tokens, self.tokens - 1) if same(value, n)), argument)
        return super().number(argument)

    def _known_part(self, node: fx.Node, reader: fx.Node, index: Index[Coord]) -> Expr | None:
        if len(index) != 1 or not _is_integers(example(node)):
            return None
        node, offsets = _uncast(self.program, node), self.offsets
        if self.program.writers(node, *sorted((reader, self.site))):
            return None
        step = al.sub(join(index[0]), self.b)
        parts = {(offsets.node, const(0)): START, (offsets.node, ONE): END}
        return ({(offsets.ends, const(0)): END, (offsets.lengths, const(0)): LENGTH} | parts).get((node, step))

    def step(self, node: fx.Node, index: Index[Coord], exact: bool) -> Expr | None:
        name, named = calls.name_of(node), calls.arguments(node)
        if name in indexing.GATHER_RULES:
            return indexing.GATHER_RULES[name](self, node, named, index)
        if len(index) == 1 and name in ("searchsorted", "bucketize"):
            return self._count_passed(node, named, index)
        if len(index) == 1 and name == "repeat_interleave" and isinstance(example(named["repeats"]), torch.Tensor):
            return self._repeated(node, named, index)
        return super().step(node, index, exact)

    def _at(self, node: fx.Node, reader: fx.Node, position: Expr) -> Expr:
        return self.lift(node, reader, (self.sizes.digits(position, example(node).size(0)),))

    def _count_passed(self, node: fx.Node, named: dict[str, Any], index: Index[Coord]) -> Expr | None:
        """How many of the offsets, or of the ends, a token has reached."""
        borders = named.get("sorted_sequence") or named["boundaries"]
        plain = example(borders).ndim == 1 and named.get("sorter") is None and isinstance(named["input"], fx.Node)
        if not plain or not (named["right"] or named.get("side") == "right"):
            return None
        if self.lift(named["input"], node, index) is not self.token:
            return None
        if _uncast(self.program, borders) is self.offsets.node and self._at(borders, node, self.b) is START:
            return al.add(self.b, ONE)
        are_ends = same(example(borders).size(0), self.batch) and self._at(borders, node, self.b) is END
        return self.b if are_ends else None

    def _repeated(self, node: fx.Node, named: dict[str, Any], index: Index[Coord]) -> Expr | None:
        """Each sequence's element, once for each of its tokens."""
        vectors = [x for x in (named["repeats"], named.get("input")) if x is not None]
        if not all(example(x).ndim == 1 and same(example(x).size(0), self.batch) for x in vectors):
            return None
        if join(index[0]) is not self.token or self._at(vectors[0], node, self.b) is not LENGTH:
            return None
        return self._at(vectors[1], node, self.b) if vectors[1:] else self.b

    @property
    def token(self) -> Expr:
        return const(0) if is_one(self.tokens) else TOKEN

    def restate(self, formula: Expr, captured: Sequence[fx.Node]) -> Expr:
        """Lifts the loads of another lifter's formula again, so that they show the offsets. `captured` is by slot."""

        def again(n: int, load: Expr) -> Expr:
            node = captured[load.value]
            if not isinstance(example(node), torch.Tensor) or not self.program.current(node) < self.site:
                return var(f"unknown{n}", load.kind)
            return self.lift(node, self.site, tuple(map(self.sizes.digits, load.args, example(node).shape)))

        return al.substitute(formula, {x: again(n, x) for n, x in enumerate(find("load", formula))})

    def within(self, formula: Expr, position: Expr) -> Expr:
        """Simplifies the formula, assuming that `position` is less than the sequence's length."""
        lengths = {x: al.add(al.add(position, ONE), var(f"slack{n}")) for n, x in enumerate((LENGTH, CUT))}
        formula = al.transform(al.substitute(al.transform(formula, self._cut), lengths), _decide)
        row, last = al.add(START, position), self.sizes(self.tokens - 1)

        def unclamp(x: Expr) -> Expr:
            idle = x.op == "minimum" and x.args[0] is row and linear.nonnegative(al.sub(x.args[1], last))
            return row if idle else _decide(x)

        return al.transform(formula, unclamp)

    def beyond(self, formula: Expr, real_query: bool = False) -> Expr:
        """Simplifies the formula, assuming that the key is padding and, with `real_query`, that the query is not."""
        formula = al.substitute(al.transform(formula, self._cut), {CUT: LENGTH, KEY: al.add(LENGTH, var("excess"))})
        return self.within(formula, QUERY) if real_query else al.transform(formula, _decide)

    def _cut(self, x: Expr) -> Expr:
        return CUT if x.op == "minimum" and set(x.args) == {LENGTH, self.limit} else _decide(x)


def _decide(x: Expr) -> Expr:
    """Folds a minimum, maximum or equality of two integers whose order is known."""
    if x.op not in ("minimum", "maximum", "eq") or x.args[0].kind != "int":
        return x
    a, b = x.args
    if x.op == "eq":
        return FALSE if FALSE in (al.le(a, b), al.le(b, a)) else al.le(a, b) if a is b else x
    for low, high in ((a, b), (b, a)):
        if al.le(low, high) is const(True):
            return low if x.op == "minimum" else high
    return x
