"""Under `max-autotune`: times the kernels that could take a site, where random inputs stand for its own."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from ..compat.symbols import hint, is_static
from ..kernels import Provider, Target
from ..runtime import timings
from ..runtime.provider import trains
from ..spec import AttentionSpec, Operands, Original
from ..spec.isolation import isolated
from .options import Options
from .planner import Plan, plan, spreads_nan, stand_ins

RIVALS = ("cudnn", "flash", "flash_attn", "triton")
Shape = tuple[tuple[int, ...], tuple[int, ...]]  # sizes and strides


def plan_by_timing(
    spec: AttentionSpec, operands: Operands, target: Target, options: Options, original: Original, with_lse: bool
) -> Plan[Provider]:
    by_rules = plan(spec, operands, target, options, original, with_lse)
    q, static = operands.q, all(is_static(n) for x in operands[:3] for n in (*x.shape, *x.stride()))
    plain = not (operands.tensors or operands.sizes or spec.jagged or spec.dropout) and operands.sink is None
    if not (by_rules.provider and target.tunes and static and plain and q.itemsize == 2) or options.kernel or with_lse:
        return by_rules
    plans = {name: plan(spec, operands, target, replace(options, kernel=(name,)), original) for name in RIVALS}
    providers = {name: x.provider for name, x in plans.items() if x.provider and not spreads_nan(x.provider, spec)}
    if len(providers) < 2:
        return by_rules
    shapes = [(tuple(map(hint, x.shape)), tuple(map(hint, x.stride()))) for x in operands[:3]]
    best = _race(providers, spec, target, shapes, q.dtype, q.device, trains(operands))
    winner = providers[best]
    others = {name: why for name, why in by_rules.alternatives.items() if name != winner.name}
    others |= {name: f"timed, and slower than {best}" for name in providers if name != best}
    reason = f"{best} was the fastest of {', '.join(providers)} when timed on this GPU"
    fallbacks = stand_ins(winner, providers.values(), options)
    return Plan(winner, winner.name, reason, others, fallbacks=fallbacks, held_bytes=plans[best].held_bytes)


@isolated
def _race(
    providers: dict[str, Provider],
    spec: AttentionSpec,
    target: Target,
    shapes: list[Shape],
    dtype: torch.dtype,
    device: torch.device,
    train: bool,
) -> str:
    inputs: list[Tensor] = []

    def ready(provider: Provider) -> Callable[[], None]:
        if not inputs:
            inputs.extend(_random(shape, dtype, device).requires_grad_(train) for shape in shapes)

        def step() -> None:
            out = provider.call(spec, Operands(inputs[0], inputs[1], inputs[2], None, [], []), target, False)
            if train:
                torch.autograd.grad(out, inputs, out.detach())

        step()
        return step

    question = {"spec": spec.text, "shapes": shapes, "dtype": str(dtype), "train": train}
    return timings.fastest(question, {name: partial(ready, x) for name, x in providers.items()}, device)


def _random(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """From a generator of its own, so that the user's draws stay as they were."""
    span = 1 + sum((n - 1) * stride for n, stride in zip(*shape, strict=True))
    return torch.randn(span, dtype=dtype, device=device, generator=torch.Generator(device)).as_strided(*shape)
