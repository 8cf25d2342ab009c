"""Sequences of different lengths that lie one after another, and stand for a padded batch."""

from __future__ import annotations

from dataclasses import dataclass, replace

from . import algebra as al
from .expr import BATCH, Expr, const

MAX_TOKENS = 2**30  # so that sums of offsets and positions fit in 32 bits


@dataclass(frozen=True)
class Sequences:
    """Where the queries or the keys of batch `b` lie in a tensor `[1, heads, tokens, dim]`.

    Tokens past the limit of their sequence, and those of no sequence, take no part. Their results are zero.
    """

    start: Expr  # `offsets[b]`, or `b * limit` for a side that is not jagged
    limit: Expr  # the padded length, a formula of sizes
    tight: bool = False  # offsets that leave any token out are an error
    uncut: bool = False  # a sequence that is longer than the limit is an error

    @staticmethod
    def uniform(length: Expr) -> Sequences:
        return Sequences(al.mul(BATCH, length), length)

    @property
    def offsets(self) -> int | None:
        """Their slot among the spec's tensors."""
        return self.start.value if self.start.op == "load" else None

    @property
    def end(self) -> Expr:
        return al.substitute(self.start, {BATCH: al.add(BATCH, const(1))})

    @property
    def length(self) -> Expr:
        """Before any cut."""
        return self.limit if self.offsets is None else al.sub(self.end, self.start)


@dataclass(frozen=True)
class Jagged:
    queries: Sequences
    keys: Sequences
    padding: float | None = None  # the logit of the keys that a sequence lacks, if a softmax counts them

    @property
    def sides(self) -> tuple[Sequences, Sequences]:
        return self.queries, self.keys

    @property
    def is_uncut(self) -> bool:
        """Whether valid offsets give no sequence that the limits cut off."""
        checked = {(x.start, x.limit) for x in self.sides if x.uncut or x.tight or x.offsets is None}
        return all((x.start, x.limit) in checked for x in self.sides)

    @property
    def surplus(self) -> Expr:
        """How many more keys than queries a sequence has."""
        return al.sub(self.keys.length, self.queries.length)

    @property
    def formulas(self) -> tuple[Expr, ...]:
        return self.queries.start, self.queries.limit, self.keys.start, self.keys.limit

    def with_formulas(self, *formulas: Expr) -> Jagged:
        queries, keys = (replace(x, start=formulas[2 * n], limit=formulas[2 * n + 1]) for n, x in enumerate(self.sides))
        return Jagged(queries, keys, self.padding)
