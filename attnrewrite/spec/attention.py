"""What one attention computes, free of any graph and any device."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import torch

from . import text
from .algebra import ONE
from .expr import BATCH, SCORE, TRUE, Expr, find, load
from .jagged import Jagged, Sequences

FORMAT = 1
MAX_TEXT = 2**20
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
FORMULAS = ("score", "mask", "gate")
# How the replaced code holds its scores
Original = Literal["matrix", "sdpa", "unmasked sdpa", "windows", "tiny windows", "flex"]


class Hints(NamedTuple):
    """What is known about the calls of a spec. Hints let a kernel be faster, and never change its result."""

    lengths: tuple[int, int] | None = None  # of queries and keys, if every call has the same
    frozen: str | None = None  # a digest of the tensors that the mask loads from, if they never change
    occupancy: float | None = None  # of a frozen mask: the share that it keeps of those 64 x 64 blocks that it touches
    rounds_sums: bool = False  # whether eager rounds each sum of scores and a bias to half precision
    gathers: int = 0  # how many of its further products eager puts in place by a gather or an embedding
    runs: tuple[int, ...] = ()  # the offsets of those that a frozen mask leaves; see `runs.py`


OPTIONAL_HINTS = {"rounds_sums": False, "gathers": 0, "runs": []}  # format 1 may lack them
NO_HINTS = Hints()


class Pages(NamedTuple):
    """Keys and values are pools `[pages, kv_heads, places, dim]`. These formulas of `b` and `j` find a token there.

    Only for inference, and never in a stored program.
    """

    page: Expr
    place: Expr
    keys: Expr  # how many a query has, as a formula of sizes


@dataclass(frozen=True)
class AttentionSpec:
    """For query `i` of head `h` in batch `b`, over the keys `j` where `mask` holds:

        weights = softmax(score)        # or `score` itself, without `softmax`
        out = sum(dropout(weights * gate) * v)

    `score` is a formula of `q[i] . k[j]` and the position; `mask` and `gate` are formulas of the position.
    Finite fills such as -1e9 are part of `score`. A row with no key gives zeros.
    """

    score: Expr
    mask: Expr = TRUE
    gate: Expr = ONE
    softmax: bool = True
    zero_nan_rows: bool = False  # a row whose softmax is NaN gives zeros, as after `nan_to_num`
    dropout: float = 0.0
    bfloat16_scores: bool = False  # eager rounds the scores to bfloat16, so functions of them may be approximated
    fill_dtype: str | None = None  # the half precision in which a fill is added, and swallows the score
    jagged: Jagged | None = None  # positions then count from the start of each sequence
    confines_nan: bool = False  # eager never multiplies a masked pair, so a NaN in its tokens must not reach it
    hints: Hints = NO_HINTS
    pages: Pages | None = None  # never together with `jagged`

    @property
    def formulas(self) -> tuple[Expr, Expr, Expr]:
        return self.score, self.mask, self.gate

    @property
    def all_formulas(self) -> tuple[Expr, ...]:
        return self.formulas + (self.jagged.formulas if self.jagged else self.pages or ())

    def with_formulas(self, score: Expr, mask: Expr, gate: Expr, *rest: Expr) -> AttentionSpec:
        """Takes them in the order of `all_formulas`."""
        jagged, pages = self.jagged and self.jagged.with_formulas(*rest), self.pages and Pages(*rest)
        return replace(self, score=score, mask=mask, gate=gate, jagged=jagged, pages=pages)

    def with_hints(self, **hints: Any) -> AttentionSpec:
        return replace(self, hints=self.hints._replace(**hints))

    @cached_property
    def text(self) -> str:
        """The form that operators take as an argument."""
        plain = {f.name: getattr(self, f.name) for f in fields(self) if f.name not in FORMULAS}
        plain |= {"coarse": plain.pop("bfloat16_scores"), **plain.pop("hints")._asdict()}  # as format 1 names them
        plain = {name: x for name, x in plain.items() if x or name not in OPTIONAL_HINTS}
        if plain.pop("pages"):
            plain["paged"] = True
        if self.jagged:
            plain["jagged"] = {name: [getattr(x, name) for x in self.jagged.sides] for name in ("tight", "uncut")}
            plain["jagged"]["padding"] = self.jagged.padding
        return json.dumps({"format": FORMAT, **plain, **text.encode(*self.all_formulas)}, separators=(",", ":"))


@lru_cache(maxsize=1024)
def parse(source: str) -> AttentionSpec:
    """The inverse of `AttentionSpec.text`. It raises nothing but `ValueError`."""
    try:
        if len(source) > MAX_TEXT:
            raise ValueError(f"it is longer than {MAX_TEXT:,} characters")
        data = {"confines_nan": False} | OPTIONAL_HINTS | json.loads(source)
        if type(data["format"]) is int and data["format"] > FORMAT:
            raise ValueError(
                f"it has format {data['format']!s:.9}, and this release reads {FORMAT}; upgrade attnrewrite"
            )
        for name, is_valid in _FIELDS.items():
            if not is_valid(data[name]):
                raise ValueError(f"{name} is {data[name]!r:.40}")
        score, mask, gate, *rest = text.decode(data)
        if (score.kind, mask.kind, gate.kind) != ("float", "bool", "float") or mask.uses(SCORE) or gate.uses(SCORE):
            raise ValueError("its formulas are not a score, a mask and a gate")
        plain = {name: data[name] for name in _FIELDS if name != "format"}
        plain["bfloat16_scores"], hints = plain.pop("coarse"), map(plain.pop, Hints._fields)
        plain["hints"] = Hints._make(tuple(x) if isinstance(x, list) else x for x in hints)
        plain["jagged"] = None if data["jagged"] is None else _parse_jagged(rest, **data["jagged"])
        return AttentionSpec(score, mask, gate, **plain, pages=Pages(*rest) if "paged" in data else None)
    except (KeyError, IndexError, RecursionError, TypeError, ValueError) as error:
        problem = f"it lacks {error}" if isinstance(error, KeyError) else error
        raise ValueError(f"not a valid attention spec: {problem!s:.200}") from error


_FIELDS: dict[str, Callable[[Any], bool]] = {
    "format": lambda x: type(x) is int and x == FORMAT,
    **dict.fromkeys(("softmax", "zero_nan_rows", "coarse", "confines_nan", "rounds_sums"), lambda x: type(x) is bool),
    "dropout": lambda x: type(x) in (int, float) and 0 <= x < 1,
    "fill_dtype": lambda x: x in (None, "float16", "bfloat16"),
    "lengths": lambda x: x is None or [type(n) is int and 0 < n < 2**63 for n in x] == [True, True],
    "gathers": lambda x: type(x) is int and x >= 0,
    "runs": lambda x: type(x) is list and all(type(n) is int for n in x) and x == sorted(set(x)),
    "frozen": lambda x: x is None or type(x) is str,
    "occupancy": lambda x: x is None or (type(x) is float and 0 <= x <= 1),
}


def _parse_jagged(formulas: list[Expr], tight: list[bool], uncut: list[bool], padding: float | None) -> Jagged:
    queries, keys = (Sequences(formulas[2 * n], formulas[2 * n + 1], bool(tight[n]), bool(uncut[n])) for n in (0, 1))
    for side in (queries, keys):
        sized = side.limit.kind == "int" and not side.limit.variables and not find("load", side.limit)
        if not sized or side.start not in (
            load(side.offsets or 0, "int", (BATCH,)),
            Sequences.uniform(side.limit).start,
        ):
            raise ValueError("its sequences have neither offsets nor one length")
    if (queries.offsets is None and keys.offsets is None) or not (padding is None or type(padding) is float):
        raise ValueError("its sequences are not jagged, or their padding is no number")
    return Jagged(queries, keys, padding)


class Operands(NamedTuple):
    """The values that a spec is run on. Each key head serves `heads // kv_heads` consecutive query heads."""

    q: torch.Tensor  # [batch, heads, queries, dim]
    k: torch.Tensor  # [batch, kv_heads, keys, dim]
    v: torch.Tensor  # [batch, kv_heads, keys, value_dim]
    sink: torch.Tensor | None  # [batch, heads, queries], as a rule float32: one more logit in each row, with no value
    tensors: list[torch.Tensor]  # what the formulas load from
    sizes: list[int]  # their dynamic sizes

    @property
    def unrounded(self) -> bool:
        """float32 values beside half-precision queries are multiplied in half precision, but give float32 results."""
        return self.v.dtype != self.q.dtype

    @property
    def extents(self) -> tuple[int, int, int, int]:
        """The lengths of the axes b, h, i and j."""
        return self.q.size(0), self.q.size(1), self.q.size(2), self.k.size(2)
