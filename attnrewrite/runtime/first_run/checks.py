"""Compares a kernel's results with the plain formula on a sample of the rows.

The gradient of a key sums over all rows. So the backward pass runs once more, with a random gradient for the sampled
rows and zero for all others. Those rows then decide every gradient in full, also that of a learned bias.
"""

from __future__ import annotations

import contextlib
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from ...compat.dispatch import like_user_code
from ...spec.expr import SCORE, Expr, walk
from ...spec.products import factor_slots, read_dot
from ..calls import Gradients, Results, Route, Upstream
from .formula import EXACT, KEY_CHUNK, Precision, Rows, Slopes
from .sample import Piece, Site, pieces_of
from .verdicts import FLOORS, OWN_ERRORS, Comparison, compare, joined, judge, largest, norm

OUT, DQ, DK, DV = "output", "gradient of the queries", "gradient of the keys", "gradient of the values"
DSINK, DLEARNED = "gradient of the sink", "gradient of a learned tensor"
LAST_KEYS = 64  # are compared on their own, as they would vanish among many
KINKS = {"lt", "le", "eq", "maximum", "minimum", "clamp_min", "clamp", "abs"}
FLOOR_AT_KINKS = 2e-2  # where a score lies at one, its last bit decides a whole term of a gradient
UNBOUNDED = {"exp", "log", "sqrt", "div"}
TAME_PRODUCT, TAME_VALUE = 1e6, 1e4  # of the largest query and key, and of the largest value


class _Sampled(NamedTuple):
    """The formula for a piece, exactly and with eager's rounding. Only its `judged` rows have one right result."""

    exact: Rows
    rough: Rows
    judged: Tensor

    @staticmethod
    def of(site: Site, piece: Piece) -> _Sampled:
        exact, rough = (Rows(site, piece, x) for x in (EXACT, Precision.of_eager(site.operands.q.dtype)))
        judged = exact.is_plain & rough.is_plain
        exact.restrict(judged)
        rough.restrict(judged)
        return _Sampled(exact, rough, judged)


@contextlib.contextmanager
def unobserved() -> Iterator[None]:
    """Without autograd, autocast or the caller's modes."""
    with like_user_code(), torch.inference_mode():
        yield


def check_forward(site: Site, route: Route, results: Results) -> bool:
    with unobserved():
        found = [x for piece in pieces_of(site) for x in _compare_outputs(_Sampled.of(site, piece), route, results)]
        return judge(_allowing_for_dropout(site, found), [OUT], partial(_has_wild_inputs, site))


def _compare_outputs(sampled: _Sampled, route: Route, results: Results) -> Iterator[Comparison]:
    (exact, rough, judged), site = sampled, sampled.exact.site
    rows_of, floor = partial(site.rows_of, piece=exact.piece), _floor(site)
    out, terms = rows_of(results.out).where(judged[:, None], 0.0), norm(exact.used * _lengths(exact.v))
    evenly = exact.keep * (exact.used.sum(1, True) / exact.keep.sum(1, True).clamp(min=1))
    signal = norm(exact.out - EXACT.over_keys(evenly, exact.v)) if exact.scores.diff().any() else 0.0
    yield compare(OUT, out, exact.out, rough.out, terms, floor)._replace(signal=signal)
    if route.has_second_output:
        second = rows_of(results.spare).where(judged[:, None], 0.0) + out * route.remainders
        yield compare("second output", second, exact.out, rough.out, terms, floor)
    has_more_logits = site.operands.sink is not None or (site.spec.jagged and site.spec.jagged.padding is not None)
    if route.with_lse and not has_more_logits:
        lse = rows_of(results.lse) + (rows_of(results.peak) if route.with_peak else 0.0)
        lse, *wanted = (x.where(judged & exact.lse.isfinite(), 0.0) for x in (lse, exact.lse, rough.lse))
        yield compare("logsumexp", lse, wanted[0], wanted[1], math.sqrt(len(lse)), floor)


def check_backward(site: Site, upstream: Upstream, run: Callable[[Upstream], list[Tensor]]) -> bool:
    """`run` gives the kernel's gradients. The one that it gets is laid out like the real one, unless that overlaps."""
    probe = upstream._replace(grad=_zeros_like(upstream.grad), lse_grad=_zeros_like(upstream.lse_grad))
    generator, heads = torch.Generator("cpu").manual_seed(0), defaultdict(list)
    with unobserved():
        for piece in pieces_of(site):
            judged = _Sampled.of(site, piece).judged
            for x in (site.rows_of(x, piece) for x in (probe.grad, probe.lse_grad) if x is not None):
                x.copy_(torch.randn(x.shape, generator=generator, device="cpu"))[~judged] = 0
            heads[piece.b, site.key_head(piece)].append(piece)
    if not heads:
        return False
    dq, dk, dv, *more = run(probe)
    dsink = None if site.operands.sink is None else more.pop(0)
    got = Gradients(dq, dk, dv, dsink, {int(n): more.pop(0) for n in upstream.learned})
    with unobserved():
        for remainder in more:
            dv += remainder
        tally = _Tally(site, probe, got)
        for pieces in heads.values():
            tally.add_head(pieces)
        return judge(_allowing_for_dropout(site, tally.finish()), [DQ, DK, DV], partial(_may_overflow, site, upstream))


class _Pairs(NamedTuple):
    """For a gradient of the keys or values, which is `pairs.mT @ rows`."""

    exact: Tensor
    rough: Tensor
    terms: Tensor  # for each pair
    rows: Tensor


class _Tally:
    """Takes what the sample explains out of the kernel's gradients, so that zeros must remain."""

    def __init__(self, site: Site, probe: Upstream, got: Gradients) -> None:
        self.site, self.probe, self.got, self.floor = site, probe, got, _floor(site)
        self.found: list[Comparison] = []
        self.sizes = {n: float(torch.linalg.vector_norm(x)) for n, x in got.tensors.items()}
        self.allowed = {n: self.floor * size for n, size in self.sizes.items()}

    def add_head(self, pieces: Sequence[Piece]) -> None:
        """They share their keys."""
        by_result = zip(*(self._add_rows(_Sampled.of(self.site, x)) for x in pieces), strict=True)
        precision, keys = Precision.of_eager(self.got.q.dtype), pieces[0].keys
        tail = max(0, keys - LAST_KEYS)
        chunks = [*(slice(n, min(n + KEY_CHUNK, tail)) for n in range(0, tail, KEY_CHUNK)), slice(tail, keys)]
        for name, whole, parts in zip((DK, DV), self.got[1:3], by_result, strict=True):
            exact, rough, terms, rows = map(torch.cat, zip(*parts, strict=True))
            got, terms, found = self.site.keys_of(whole, pieces[0]), terms * _lengths(rows)[:, None], []
            for at in chunks:
                wanted = EXACT.product(exact[:, at].mT, rows), precision.product(rough[:, at].mT, rows)
                found.append(compare(name, got[at], *wanted, norm(terms[:, at]), self.floor))
            self.found += [joined(found), found[-1]._replace(allowed=found[-1].allowed + joined(found).allowed / 100)]
            got.zero_()

    def _add_rows(self, sampled: _Sampled) -> tuple[_Pairs, _Pairs]:
        """A kernel takes each row's `out . grad` from a rounded output. Its keys all share that error."""
        (exact, rough, _), learned = sampled, list(self.got.tensors)
        rows_of = partial(self.site.rows_of, piece=exact.piece)
        grad = rows_of(self.probe.grad)
        lse_grad = grad.new_zeros(()) if self.probe.lse_grad is None else rows_of(self.probe.lse_grad)
        slopes, rough_slopes = (x.backward(grad, lse_grad, learned) for x in (exact, rough))
        delta = (_lengths(grad * exact.out) + (grad * exact.out).sum(1).abs() + lse_grad.abs()) * self.site.spec.softmax
        shifts = exact.shares(exact.weights * delta[:, None], torch.zeros_like(exact.weights), learned)
        scores, rough_scores = slopes.shares[SCORE], rough_slopes.shares[SCORE]
        pairs = scores.abs() + shifts[SCORE].abs()
        terms = norm(pairs * _lengths(exact.k)) + norm(EXACT.over_keys(shifts[SCORE], exact.k))
        wanted = EXACT.over_keys(scores, exact.k), rough.precision.over_keys(rough_scores, exact.k)
        self._take(DQ, rows_of(self.got.q), *wanted, terms)
        if self.got.sink is not None and exact.sink_weights is not None:
            assert slopes.of_sink is not None and rough_slopes.of_sink is not None
            terms = norm(exact.sink_weights * delta)
            self._take(DSINK, rows_of(self.got.sink), slopes.of_sink, rough_slopes.of_sink, terms)
        for leaf in slopes.shares.keys() - {SCORE}:
            self._take_learned(exact, leaf, slopes, rough_slopes, shifts[leaf])
        return _Pairs(scores, rough_scores, pairs, exact.q), _Pairs(exact.used, rough.used, exact.used, grad)

    def _take(self, name: str, got: Tensor, exact: Tensor, rough: Tensor, terms: float) -> None:
        self.found.append(compare(name, got, exact, rough, terms, self.floor))
        got.zero_()

    def _take_learned(self, exact: Rows, leaf: Expr, slopes: Slopes, rough: Slopes, shift: Tensor) -> None:
        share = slopes.shares[leaf]
        terms = norm(share) + norm(shift.abs().sum(1))
        allowed = OWN_ERRORS * norm(rough.shares[leaf] - share) + self.floor * terms
        if leaf.op == "load":
            exact.block.scatter_add(self.got.tensors[leaf.value], leaf, -share.float()[None, None])
            self.allowed[leaf.value] += allowed
            return
        exact.block.add_to_factors(self.got.tensors, leaf, -share.float()[None, None])
        first, second = (x.slot for x in read_dot(leaf).factors)
        for slot, other in ((first, second), (second, first)):
            if slot in self.allowed:
                self.allowed[slot] += allowed * float(_lengths(self.site.operands.tensors[other]).amax())

    def finish(self) -> list[Comparison]:
        for name, rest in zip((DQ, DK, DV, DSINK), self.got[:4], strict=True):
            if rest is not None:
                whole = joined([x for x in self.found if x.name == name] or [Comparison(name, 0, 0, 0, 0)])
                self.found.append(whole._replace(error=largest(rest), signal=0.0))
        for n, rest in self.got.tensors.items():
            error, allowed = float(torch.linalg.vector_norm(rest)), self.allowed[n] if self.sizes[n] < math.inf else 0.0
            self.found.append(Comparison(DLEARNED, error, allowed, self.sizes[n], 0.0))
        return self.found


def _zeros_like(x: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    axes = sorted((stride, n) for stride, n in zip(x.stride(), x.shape, strict=True) if n > 1)
    extents = [1, *(stride * n for stride, n in axes)]
    overlaps = any(stride < extent for (stride, _), extent in zip(axes, extents, strict=False))
    return x.new_zeros(x.shape) if overlaps else x.new_empty_strided(x.shape, x.stride()).zero_()


def _lengths(x: Tensor) -> Tensor:
    return torch.linalg.vector_norm(x, dim=-1, dtype=torch.promote_types(x.dtype, torch.float32))


def _floor(site: Site) -> float:
    products = factor_slots(site.spec.score)
    has_kinks = any(x.op in KINKS and (products or x.uses(SCORE)) for x in walk(site.spec.score))
    return FLOOR_AT_KINKS if has_kinks else FLOORS[site.operands.q.dtype]


def _allowing_for_dropout(site: Site, found: list[Comparison]) -> list[Comparison]:
    """If the draws cannot be repeated, a result must only be finite and of a likely size."""
    if site.draws or not site.spec.dropout:
        return found
    slack = 1 + 4 / _floor(site) / (1 - site.spec.dropout)
    return [x._replace(allowed=x.allowed * slack, signal=x.signal * slack) for x in found]


def _has_wild_inputs(site: Site) -> bool:
    """A kernel multiplies whole tiles, so a NaN or an overflow may reach a row whose formula does not read it."""
    q, k, v, sink, tensors, _ = site.operands
    floats = (x for x in (sink, *tensors) if x is not None and x.is_floating_point() and x.numel())
    is_tame = largest(q) * largest(k) < TAME_PRODUCT and largest(v) < TAME_VALUE
    return not (is_tame and all(x.amax() < math.inf for x in floats))


def _may_overflow(site: Site, upstream: Upstream) -> bool:
    """Zero times what is not finite is NaN, so rows outside the sample count too."""
    if _has_wild_inputs(site):
        return True
    if upstream.out is not None:
        return not math.isfinite(largest(upstream.out))
    return bool(UNBOUNDED & (site.spec.score.operators | site.spec.gate.operators))
