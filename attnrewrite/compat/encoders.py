"""`nn.TransformerEncoder` asks whether its mask is causal. That breaks the graph, and Dynamo then skips all its layers.

The answer is only a hint, which the layers' native path ignores. So where they are about to take that path, a trace
for our backend does without it. No backend is called in time to arrange that, so Dynamo is told once, on import.
"""

from __future__ import annotations

import contextlib
import types
from typing import Any

import torch
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch.nn.modules import transformer

_detect: Any = transformer._detect_is_causal_mask
_as_usual = types.FunctionType(_detect.__code__, _detect.__globals__)  # a copy, for which Dynamo has no substitute
_backend_modules: set[str] = set()


def trace_through_encoders(backend_module: str) -> None:
    """For the backends that are defined in this module. Eager code and other backends go on as before."""
    _backend_modules.add(backend_module)
    with contextlib.suppress(ValueError):  # it has a substitute already
        torch.compiler.substitute_in_graph(_detect, skip_signature_check=True)(_detect_unless_idle)


def is_traced_for_us(output: Any) -> bool:
    backend = getattr(output.compiler_fn, "_torchdynamo_orig_backend", output.compiler_fn)
    return getattr(getattr(backend, "compiler_fn", backend), "__module__", None) in _backend_modules


def _detect_unless_idle(mask: Any, is_causal: bool | None = None, size: int | None = None) -> bool:
    if is_causal is None and mask is not None and not torch.is_grad_enabled() and _hint_is_idle():
        return False
    return _as_usual(mask, is_causal, size)


@torch.compiler.assume_constant_result
def _hint_is_idle() -> bool:
    """Either answer gives the same results, so it needs no guard."""
    output = InstructionTranslator.current_tx().output
    if not is_traced_for_us(output):
        return False
    tracer: Any = output.current_tx
    while tracer and tracer.f_code is not torch.nn.TransformerEncoder.forward.__code__:
        tracer = tracer.parent
    layers = getattr(getattr(tracer and tracer.symbolic_locals["self"], "value", None), "layers", [None])
    return all(
        type(x) is torch.nn.TransformerEncoderLayer and not x.training and x.self_attn.batch_first for x in layers
    )
