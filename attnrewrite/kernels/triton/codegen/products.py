"""Generates the functions that compute a spec's further products, and their gradients, from `skeleton/factors.py`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from ....spec.expr import Expr
from ....spec.products import Factor, FurtherProduct
from .printer import Printer
from .source import branch, define

NAMES = "load_factors", "product_tiles", "zero_factor_grads", "add_factor_grads", "finish_factor_grads"
SIDES, BLOCKS = ("QUERY_SIDE", "KEY_SIDE"), ("of_queries", "of_keys")
LENGTHS = "inputs.lengths.queries", "inputs.lengths.keys"
DISTANCES = "inputs.lengths.queries + inputs.lengths.keys - 1"


class Sized(NamedTuple):
    product: FurtherProduct
    dim: int
    width: int  # of its blocks

    @property
    def of_tokens(self) -> tuple[Factor | None, Factor | None]:
        return self.product.by_query, self.product.by_key

    @property
    def side(self) -> int:
        """Of the tokens that meet the table of a product by distance."""
        return int(self.product.by_query is None)


def with_products(loads: int, products: int) -> str:
    entries = [*(f"loaded[{n}]" for n in range(loads)), *(f"tiles[{n}]" for n in range(products))]
    return define("with_products(loaded, tiles)", [f"return {_tuple(entries)}"])


class Writer:
    """In its functions, `of_queries[n]` and `of_keys[n]` are blocks of product `n`, or 0 if it has no such factor."""

    def __init__(self, products: Sequence[Sized], learned: Sequence[int], printer: Callable[[], Printer]) -> None:
        self.products, self.learned, self.printer = products, learned, printer
        self.kept = [n for n, x in enumerate(products) if self._learns(x.product.by_query)]  # summed in registers

    def functions(self, shares: Mapping[Expr, Expr], unpack: str) -> list[str]:
        """`shares` has the gradient of each product with a learned factor."""
        zeros = (f"tl.zeros([ROWS, {self.products[n].width}], tl.float32)" for n in self.kept)
        return [
            define("load_factors(b, h, tokens, inputs, SIDE: tl.constexpr)", self._load_factors()),
            define(
                "product_tiles(of_queries, of_keys, b, h, rows, columns, inputs, DOWN: tl.constexpr)", self._tiles()
            ),
            define("zero_factor_grads(ROWS: tl.constexpr)", [f"return {_tuple(list(zeros))}"]),
            define(
                "add_factor_grads(totals, score, dlogit, allowed, pairs, of_queries, of_keys, rows, columns, sums)",
                [unpack, *self._add_grads(shares)],
            ),
            define("finish_factor_grads(totals, b, h, i, inputs, sums)", self._finish_grads()),
        ]

    def _learns(self, factor: Factor | None) -> bool:
        return factor is not None and factor.slot in self.learned

    def _load(self, emit: Printer, x: Sized, factor: Factor, rows: str, count: str) -> str:
        place = f"{emit(factor.batch)}, {emit(factor.head)}, {rows}, {count}"
        return f"factor_rows(inputs.tensors[{factor.slot}], {place}, {x.dim}, {x.width})"

    def _add(self, emit: Printer, x: Sized, factor: Factor, rows: str, count: str, grad: str) -> None:
        place = f"{emit(factor.batch)}, {emit(factor.head)}, {rows}, {count}"
        emit.lines.append(f"add_to_factor(sums[{self.learned.index(factor.slot)}], {place}, {grad}, {x.dim})")

    def _load_factors(self) -> list[str]:
        def of(side: int) -> list[str]:
            emit, factors = self.printer(), ((x, x.of_tokens[side]) for x in self.products)
            blocks = [self._load(emit, x, factor, "tokens", LENGTHS[side]) if factor else "0" for x, factor in factors]
            return [*emit.lines, f"result = {_tuple(blocks)}"]

        return [*branch("SIDE == QUERY_SIDE", of(0), of(1)), "return result"]

    def _window(self, emit: Printer, n: int, table: Factor) -> None:
        """Defines `met{n}`, the numbers of the table's rows, and `window{n}`."""
        x = self.products[n]
        tokens = f"{BLOCKS[x.side]}[{n}]"
        halves = ", ".join(self._load(emit, x, table, f"met{n}[{half}]", DISTANCES) for half in (0, 1))
        emit.lines.append(
            f"met{n} = distances_met(rows.first, columns.first, inputs, {SIDES[x.side]}, {tokens}.shape[0])"
        )
        emit.lines.append(f"window{n} = Window({halves})")

    def _tiles(self) -> list[str]:
        emit, tiles = self.printer(), []
        for n, x in enumerate(self.products):
            if table := x.product.by_distance:
                self._window(emit, n, table)
                tiles.append(f"distance_tile({BLOCKS[x.side]}[{n}], window{n}, DOWN != {SIDES[x.side]})")
            else:
                tiles.append(f"aligned_tile(of_queries[{n}], of_keys[{n}], DOWN)")
        return [*emit.lines, f"return {_tuple(tiles)}"]

    def _add_grads(self, shares: Mapping[Expr, Expr]) -> list[str]:
        emit, totals = self.printer(), []
        for n, x in enumerate(self.products):
            if x.product.formula not in shares:
                continue
            tokens, table = f"{BLOCKS[x.side]}[{n}]", x.product.by_distance
            share = emit(shares[x.product.formula])
            emit.lines.append(f"grad{n} = tl.broadcast_to(tl.where(allowed, {share}, 0.0), score.shape)")
            total = f"totals[{self.kept.index(n)}]" if n in self.kept else "None"
            if table:
                self._window(emit, n, table)
                emit.lines.append(
                    f"split{n} = unskewed({f'tl.trans(grad{n})' if x.side else f'grad{n}'}, {tokens}.dtype)"
                )
                of_queries = of_keys = f"times(split{n}[1], window{n}[1], times(split{n}[0], window{n}[0], {total}))"
                for half in (0, 1) if self._learns(table) else ():
                    grad = f"times(tl.trans(split{n}[{half}]), {tokens}, None)"
                    self._add(emit, x, table, f"met{n}[{half}]", DISTANCES, grad)
            else:
                of_queries = f"times(grad{n}, of_keys[{n}], {total})"
                of_keys = f"times(tl.trans(grad{n}), of_queries[{n}], None)"
            totals += [of_queries] * (n in self.kept)
            if (by_key := x.product.by_key) and self._learns(by_key):
                self._add(emit, x, by_key, "tl.trans(j)", LENGTHS[1], of_keys)
        return [*emit.lines, f"return {_tuple(totals)}"]

    def _finish_grads(self) -> list[str]:
        emit = self.printer()
        for place, x in enumerate(self.products[n] for n in self.kept):
            assert x.product.by_query
            self._add(emit, x, x.product.by_query, "i", LENGTHS[0], f"totals[{place}]")
        return emit.lines or ["pass"]


def _tuple(entries: Sequence[str]) -> str:
    return "".join(f"{x}, " for x in entries) or "0"
