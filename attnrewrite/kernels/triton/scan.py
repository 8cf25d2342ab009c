"""Launches the kernel of `portable/skeleton/scan.py`. All is measured on an H100."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch

from ...runtime.first_run import trials
from ...runtime.numbers import Size, greatest, least
from ...runtime.plans import Buffer, LaunchPlan, LaunchPlans
from .architectures import architecture_of, new_draft
from .arguments import Strided
from .codegen.build import build
from .codegen.source import module
from .copies import readable
from .device import cdiv, multiprocessors, next_power_of_two
from .first_run import compiled_kernels
from .launch import KernelDraft
from .layout import ALIGNMENT, Unspecialised, widths
from .scheme import with_strides
from .shapes import CELL

MAX_VALUE_BLOCK = 64  # features of the values, for one program


@lru_cache
def plans(strict: bool, reverse: bool, max_exponent: float, check: trials.Check) -> LaunchPlans:
    """They take a list of q, k and v, the output, each head's scale, rate and levels, and the shift."""

    def bind(arguments: Sequence[Any], exact: bool) -> LaunchPlan:
        with new_draft(arguments, arguments[1].device, exact) as draft:
            constants = {"STRICT": strict, "REVERSE": reverse, "MAX_BITS": max_exponent / math.log(2)}
            _launch(draft, constants, *draft.arguments)
        return trials.on_trial(draft.plan([]), compiled_kernels(draft, arguments[1].dtype), draft.device, check)

    return trials.TriedPlans(bind)


def _launch(draft: KernelDraft, constants: dict[str, Any], qkv: list[Buffer], out: Buffer, *rest: Any) -> None:
    *numbers, shift = rest
    (batch, heads, queries, _), keys = out.shape, qkv[1].size(2)
    dim, value_dim = int(qkv[0].size(3)), int(out.size(3))
    width, value_width = widths(dim, value_dim)
    state, stages = architecture_of(draft.device).scan
    block = min(value_width, MAX_VALUE_BLOCK, state // width)
    first_query, first_key = greatest(shift, 0), greatest(-shift, 0)
    places, programs = greatest(first_query + queries, first_key + keys), batch * heads * cdiv(value_dim, block)
    segments = cdiv(places, span := _span(cdiv(places, CELL), programs, draft.device) * CELL)
    sizes = {"heads": heads, "segments": segments, "span": span, "places": places, "queries": queries, "keys": keys}
    sizes |= {"first_query": first_query, "first_key": first_key}
    given = with_strides(dict(zip("QKV", map(readable, qkv), strict=True)) | {"Out": out})
    given |= {name: Unspecialised(n) for name, n in sizes.items()}
    for name, x in zip(("scales", "rates", "levels"), numbers, strict=True):
        given[name] = x and Strided(x, tuple(map(Unspecialised, x.strides[:2])))
    given["States"] = draft.new_scratch([greatest(programs * (segments - 1), 1), width, block], torch.float32)
    constants |= {"DIM": dim, "VALUE_DIM": value_dim, "DIM_BLOCK": width, "VALUE_BLOCK": block}
    kernels = build(module(constants | {"ALIGNMENT": ALIGNMENT, "WIDE": True}, None, []), "portable.skeleton.scan")
    for sums_states in (True, False):
        count = programs * (segments - sums_states)
        draft.launch(
            kernels, "scan_kernel", count, given | {"SUMS_STATES": sums_states}, num_warps=4, num_stages=stages
        )


def _span(chunks: Size, programs: Size, device: torch.device) -> Size:
    """The chunks of a segment. Segments fill the GPU, but each program goes through the states of all earlier ones."""
    wanted = least(multiprocessors(device) // programs, math.isqrt(2 * next_power_of_two(chunks)))
    return cdiv(chunks, greatest(wanted, 1))
