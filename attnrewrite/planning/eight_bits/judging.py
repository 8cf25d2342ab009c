"""Measures a site's 8 bits against its half precision on real inputs, and runs whichever it should.

An error past the bound is final. Speed is judged for each class of sizes, by times that are kept on disk.
"""

from __future__ import annotations

import json
import math
from collections.abc import Hashable
from dataclasses import replace
from functools import lru_cache, partial
from itertools import count
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ...compat.autograd import in_custom_forward
from ...compat.dispatch import like_user_code
from ...kernels import TRITON, Target
from ...kernels.triton import eight_bits
from ...kernels.triton.device import next_power_of_two
from ...kernels.triton.shapes import CELL
from ...report import Precision, is_recording, note
from ...runtime import faults, timings
from ...runtime.bindings import bind
from ...runtime.calls import Inputs, parse_route
from ...runtime.constant_cache import is_capturing
from ...runtime.provider import provider_of

MAX_ERROR = 0.08  # in any head of any sample, as a share of the norm of its output
MAX_REDONE = 0.1  # of the blocks of rows
# The first calls of a graph are all measured, up to so many attentions, as layers may share it.
FIRST_ATTENTIONS = 64
# Inputs change, as with the noise level of a diffusion. A prime meets each of the layers that share a site.
PERIOD = 251
LEAST_QUERIES, LEAST_KEYS, LEAST_SCORES = 512, 1024, 2**26
TOO_SMALL = "the call is too small for them to pay"
HALF, EIGHT_BITS = "half precision", "8 bits"
_plans_of = lru_cache(maxsize=256)(eight_bits.plans)  # which layers share
_judges: dict[tuple[str, str], Judge] = {}  # by the texts of the route and the site


class SiteKey(NamedTuple):
    source: str
    module: str | None = None
    node: str = ""  # tells sites of one line and module apart
    sites_in_graph: int = 1
    is_timed: bool = True  # if not, it takes 8 bits at any size and speed

    @property
    def text(self) -> str:
        return json.dumps(self)

    def measures(self, call: int) -> bool:
        """Calls count from 0."""
        return call < max(2, FIRST_ATTENTIONS // self.sites_in_graph) or call % PERIOD == 0


def is_large(batch: int, heads: int, queries: int, keys: int) -> bool:
    return queries >= LEAST_QUERIES and keys >= LEAST_KEYS and batch * heads * queries * keys >= LEAST_SCORES


def judge_of(route: str, site: str) -> Judge:
    return _judges.get((route, site)) or _judges.setdefault((route, site), Judge(route, SiteKey(*json.loads(site))))


def forget(route: str, site: str) -> None:
    _judges.pop((route, site), None)


class Judge:
    def __init__(self, route: str, site: SiteKey) -> None:
        self.route_text, self.route, self.site, self.calls = route, parse_route(route), site, count()
        self.final: Precision | None = None
        self.verdicts: dict[Hashable, Precision] = {}  # by `_class_of`

    def __call__(self, inputs: Inputs) -> list[Tensor]:
        kind = _class_of(inputs)
        if self.final:
            verdict = self.final
        elif in_custom_forward():
            verdict = self._verdict(None, "an autograd.Function or a reentrant checkpoint may differentiate it")
        elif not inputs.q.numel() or (self.site.is_timed and not is_large(*inputs.operands.extents)):
            verdict = self._verdict(None, TOO_SMALL)
        elif is_capturing(inputs.q.device):
            verdict = self.verdicts.get(kind) or self._verdict(None, "a CUDA graph was captured before any other call")
        elif self.site.measures(next(self.calls)) or kind not in self.verdicts:
            results, verdict = self._measure(inputs)
            self.verdicts[kind] = verdict = _worse(verdict, self.verdicts.get(kind))
            note(verdict)
            return results
        else:
            verdict = self.verdicts[kind]
        if not verdict.objection and (results := self._in_eight_bits(inputs)):
            if is_recording():
                note(verdict)
            return results[:-1]
        note(self.final or verdict)
        return self._in_half(inputs)

    def _verdict(self, error: float | None, objection: str | None) -> Precision:
        return Precision(self.site.source, self.site.module, error, MAX_ERROR, objection)

    def _in_eight_bits(self, inputs: Inputs) -> list[Tensor]:
        """The results and the doubts, or nothing if the kernel fails."""
        try:
            return list(_plans_of(self.route)(*inputs))
        except Exception as failure:
            if faults.is_out_of_memory(failure) or not self.route.fallbacks:
                raise
            faults.warn("the kernel for 8 bits", HALF, faults.cause_of(failure))
            self.final = self._verdict(None, f"their kernel failed ({faults.cause_of(failure)})")
            return []

    def _measure(self, inputs: Inputs) -> tuple[list[Tensor], Precision]:
        """Also the results that the call is to give."""
        half = self._in_half(inputs)
        try:
            if results := self._in_eight_bits(inputs):
                with like_user_code(), torch.no_grad():
                    error, redone = worst_error(results[0], half[0]), _redone(results.pop(), inputs.q.size(2))
                if not error <= MAX_ERROR:
                    self.final = self._verdict(error, "their error is past the bound")
        except Exception as failure:
            if not faults.is_out_of_memory(failure):
                raise
            return half, self._verdict(None, "memory ran out in measuring them")
        if self.final:
            return half, self.final
        if self.site.is_timed and redone > MAX_REDONE:
            return half, self._verdict(error, "they cannot hold the numbers of many rows")
        if self.site.is_timed and inputs.q.is_cuda and self._faster(inputs, redone > 0) == HALF:
            return half, self._verdict(error, "they are no faster at this size")
        return results, self._verdict(error, None)

    def _faster(self, inputs: Inputs, redoes: bool) -> str:
        steps = {HALF: partial(self._in_half, inputs), EIGHT_BITS: partial(_plans_of(self.route), *inputs)}
        question = {"route": self.route_text, "inputs": str(_class_of(inputs)), "redoes": redoes}
        return timings.fastest(question, {name: partial(partial, x) for name, x in steps.items()}, inputs.q.device)

    def _in_half(self, inputs: Inputs) -> list[Tensor]:
        """Laid out as the operator promises."""
        route = self.route
        if route.kernel == TRITON.key:
            return bind(self.route_text).forward(*inputs)
        target = replace(Target.of(inputs.q.device), fallbacks=route.fallbacks, any_address=True)
        with like_user_code(), torch.no_grad():
            given = route.spec, inputs.operands, target, route.heads_last, route.with_lse
            out, *lse = provider_of(route.kernel).results(*given)
            room = TRITON.allocate(route, inputs)
            out = out if out.stride() == room.out.stride() and not out.storage_offset() else room.out.copy_(out)
            return [out, room.stats, *(room.lse.copy_(x) for x in lse)]


def _worse(new: Precision, old: Precision | None) -> Precision:
    """Of two equal outcomes, the one with the greater error. So the report does not grow with each measurement."""
    return old if old and old.objection == new.objection and (old.error or 0) >= (new.error or 0) else new


def _redone(doubts: Tensor, queries: int) -> float:
    """The share of the blocks of rows that hold one in doubt."""
    return float(F.max_pool1d(doubts[..., :queries], CELL, ceil_mode=True).mean())


def _class_of(inputs: Inputs) -> Hashable:
    q, k, v = inputs[:3]
    lengths = tuple(next_power_of_two(n) for n in (q.size(0), q.size(2), k.size(2)))
    return lengths, q.size(1), k.size(1), q.size(3), v.size(3), q.dtype, q.device


def worst_error(out: Tensor, wanted: Tensor) -> float:
    """Of any head, as a share of its norm. Rows that are not finite in half precision do not count."""
    norms = [torch.linalg.vector_norm(x, dim=-1, dtype=torch.float32) for x in (out - wanted, wanted)]
    error, size = (torch.linalg.vector_norm(x.where(norms[1].isfinite(), 0.0), dim=-1) for x in norms)
    worst = float((error / size).where(error != 0, 0.0).max())
    return math.inf if math.isnan(worst) else worst
