"""What only the kernels in 8 bits need of the generated source."""

from __future__ import annotations

from collections import defaultdict

from ....spec import algebra as al
from ....spec.expr import KEY, Expr, find
from .printer import Printer

MAX_TERMS = 6  # with that for the end of the keys, their sum stays within 32 bits


def masked_products(mask: Expr, emit: Printer) -> list[str]:
    """The body of the function of that name in `formulas.pyi`. The mask is in digits.

    On a grid, each axis adds its own penalty. A thread meets few coordinates of each, so its pairs share the
    comparisons. Joined as booleans, those would be made again for each pair, as a thread has only seven predicates.
    """
    by_digits: dict[tuple[object, ...], list[Expr]] = defaultdict(list)
    for condition in al.operands("and", mask):
        by_digits[tuple(sorted(x.value for x in find("digit", condition) if x.uses(KEY)))].append(condition)
    if not 1 < len(by_digits) <= MAX_TERMS:
        kept = emit(mask)
        return [*emit.lines, f"return lowered(products, inside & {kept})"]
    first, *others = (f"penalty({emit(al.and_(*by_digits[x]))})" for x in sorted(by_digits, reverse=True))
    lines = [*emit.lines, f"total = {first}", *(f"total = shared_sum(total, {x})" for x in others[:-1])]
    return [*lines, f"return products + total + {others[-1]} + lowered(0, inside)"]
