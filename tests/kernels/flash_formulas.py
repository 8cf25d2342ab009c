"""Formulas with every operator, and tensors of every kind, for the printer of the CuTe DSL."""

import torch

from attnrewrite.spec import algebra as al
from attnrewrite.spec.expr import BATCH, HEAD, KEY, QUERY, SCORE, const, load, size

EXTENTS, SIZES = (2, 3, 9, 11), [4, -5]
DISTANCE = al.sub(KEY, QUERY)
BYTES, WIDE, FLAGS = load(0, "int", (KEY,)), load(1, "int", (BATCH, QUERY)), load(2, "bool", (HEAD, QUERY, KEY))
WINDOWS, NUMBER, TABLE = load(3, "float", (QUERY, KEY)), load(4, "float", ()), load(5, "float", (BYTES,))


def tensors():
    wide = torch.randint(-(2**62), 2**62, (9, 2)).T
    windows = torch.randn(19).half().index_fill(0, torch.tensor(3), torch.nan).unfold(0, 11, 1)
    flags = (torch.rand(3, 1, 11) < 0.5).expand(3, 9, 11)
    return [
        torch.arange(11, dtype=torch.uint8) * 25,
        wide,
        flags,
        windows,
        torch.tensor(0.3).double(),
        torch.randn(256),
    ]


def as_float(x):
    return al.to_kind(x, "float")


MASKS = {
    "negative quotients": al.eq(al.mod(DISTANCE, const(3)), al.add(al.floordiv(DISTANCE, size(0)), const(1))),
    "wrapping": al.lt(al.mul(WIDE, al.add(KEY, const(3))), al.mul(QUERY, const(2**59))),
    "past 32 bits": al.le(al.mod(al.mul(al.add(QUERY, KEY), const(1_000_000_007)), const(7)), HEAD),
    "logic": al.or_(al.and_(al.not_(FLAGS), al.lt(BYTES, const(140))), al.eq(FLAGS, al.lt(WINDOWS, NUMBER))),
    "extremes": al.le(
        al.apply("abs", al.clamp(DISTANCE, size(1, signed=True), BATCH)), al.where(FLAGS, HEAD, const(4))
    ),
    "casts": al.lt(al.to_kind(al.mul(TABLE, const(3.0)), "int"), al.to_kind(FLAGS, "int")),
}
SCORES = {
    "tables": al.add(al.mul(SCORE, NUMBER), al.where(FLAGS, TABLE, as_float(DISTANCE))),
    "nan": al.apply("maximum", al.apply("minimum", SCORE, WINDOWS), as_float(FLAGS)),
    "clamps": al.apply("clamp", al.apply("clamp_min", al.mul(SCORE, const(0.5)), const(-0.5)), TABLE, const(2.0)),
    "functions": al.div(
        al.add(al.apply("tanh", SCORE), al.apply("sigmoid", al.mul(SCORE, TABLE))),
        al.apply("sqrt", al.apply("log", al.add(al.apply("exp", al.apply("abs", SCORE)), al.ONE))),
    ),
    "rounding": al.add(al.mul(SCORE, al.round_to(TABLE, "bfloat16")), al.round_to(al.mul(TABLE, NUMBER), "float16")),
}
