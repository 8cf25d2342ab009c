"""An `einsum` of more than two operands, as a product of scores, factors on those, and a product with values.

    einsum("id,jd,ij,je->ie", q, k, decay, v)  ==  (q @ k.T * decay) @ v

Either product may be missing, as when the einsum gives the scores, or takes the weights.
"""

from __future__ import annotations

import string
from collections.abc import Iterator, Sequence
from functools import partial
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor, fx
from torch.backends import opt_einsum

from ...capture import Program, calls, dtensors
from ...capture.calls import example
from ...compat.symbols import hint
from ...compat.trees import tree_leaves
from .restatement import Restatement, supersede_alike
from .weighing import relabelled


class _Order(NamedTuple):
    """The operands by their numbers."""

    terms: tuple[str, ...]  # the letters of each
    result: str
    makers: tuple[int, ...]  # two whose product is the matrix, or the matrix itself
    matrix: str
    factors: tuple[int, ...]
    values: int | None

    @property
    def is_eagers(self) -> bool:
        """In any other order, a step could overflow float16 where eager's do not."""
        steps = [*self.makers, *self.factors, *[self.values] * (self.values is not None)]
        return steps == list(range(len(self.terms))) and not (opt_einsum.is_available() and opt_einsum.enabled)


def long_einsums(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if calls.name_of(node) != "einsum" or _count_operands(node) < 3 or dtensors.of(node) is not None:
            continue
        if calls.is_aten(node := program.lower(node)) and calls.name_of(node) == "einsum":
            named = calls.arguments(node)
            inputs, arrow, result = named["equation"].replace(" ", "").partition("->")
            terms = tuple(inputs.split(","))
            terms, result = _without_ellipses(terms, result, [example(x).ndim for x in named["tensors"]])
            is_plain = arrow and all(len(set(x)) == len(x) for x in terms)
            orders = (x for x in _orders(terms, result) if example(node).dtype != torch.float16 or x.is_eagers)
            if is_plain and (order := next(orders, None)):
                yield Restatement(node, partial(_in_steps, program, node, order, named["tensors"]))


def _without_ellipses(terms: tuple[str, ...], result: str, ranks: Sequence[int]) -> tuple[tuple[str, ...], str]:
    unused = "".join(x for x in string.ascii_letters if x not in "".join(terms))
    counts = [rank - len(term.replace("...", "")) for term, rank in zip(terms, ranks, strict=True)]
    spelled = tuple(term.replace("...", unused[:count][::-1]) for term, count in zip(terms, counts, strict=True))
    return spelled, result.replace("...", unused[: max(counts)][::-1])


def _count_operands(node: fx.Node) -> int:
    return sum(isinstance(x, fx.Node) for x in tree_leaves(node.args))


def _orders(terms: tuple[str, ...], result: str) -> Iterator[_Order]:
    numbers = range(len(terms))
    for makers in (*combinations(numbers, 2), *combinations(numbers, 1)):
        others = [n for n in numbers if n not in makers]
        letters, needed = dict.fromkeys("".join(terms[n] for n in makers)), result + "".join(terms[n] for n in others)
        matrix = "".join(x for x in letters if x in needed)
        summed = [x for x in letters if x not in needed]
        if len(summed) != len(makers) - 1 or any(x not in terms[n] for x in summed for n in makers):
            continue
        factors = tuple(n for n in others if set(terms[n]) <= set(matrix))
        rest = [n for n in others if n not in factors]
        if len(rest) == 1 or (not rest and summed and set(matrix) == set(result)):
            yield _Order(terms, result, makers, matrix if rest else result, factors, rest[0] if rest else None)


def _in_steps(program: Program, node: fx.Node, order: _Order, operands: Sequence[fx.Node]) -> None:
    wanted, terms = example(node), order.terms
    in_memory = sorted(range(wanted.ndim), key=lambda dim: -hint(wanted.stride(dim)))

    def code(*given: Tensor) -> Tensor:
        out = given[order.makers[0]]
        if order.makers[1:]:
            equation = f"{','.join(terms[n] for n in order.makers)}->{order.matrix}"
            out = torch.einsum(equation, *(given[n] for n in order.makers))
        for n in order.factors:
            out = out * relabelled(given[n], tuple(terms[n]), tuple(order.matrix))
        if order.values is not None:
            out = torch.einsum(f"{order.matrix},{terms[order.values]}->{order.result}", out, given[order.values])
        back = [in_memory.index(dim) for dim in range(wanted.ndim)]
        return out.to(wanted.dtype).permute(in_memory).contiguous().permute(back)

    supersede_alike(program, node, program.spell((order, *in_memory), code, operands, node))
