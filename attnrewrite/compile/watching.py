"""For `explain`: follows the operators that run outside any graph, and reports the attention among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..capture import calls
from ..compat.dispatch import TorchDispatchMode, without_mode
from ..compat.frames import calling_modules, is_under_disable
from ..compat.trees import tree_leaves
from ..report import FusedCall, Unseen, note
from ..report.callers import INTEGRATIONS, current_caller
from .fused_calls import foreign_kernel
from .splits import left_a_graph_as_scores, skipped_function

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "einsum", "linear", "sparse_sampled_addmm", "_sparse_addmm"}
PRODUCTS |= {"_sparse_mm", "_sparse_sparse_matmul"}
SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "exp", "exp_", "exp2", "exp2_"}
NATIVE_LAYERS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
SPARSE_SOFTMAX = "_sparse_softmax"
SCORES, LEARNED = "scores", "learned"
DISABLED = "this attention runs under `torch.compiler.disable`, and so outside any graph"
SPARSE = (
    "this attention uses sparse tensors, which Dynamo does not capture; "
    "`attnrewrite.functional.sparse_attention` fuses a softmax over a sparse mask"
)


class Watcher(TorchDispatchMode):
    """An attention is a product of two activations, a softmax or `exp` of that, and a product with the result."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.marks = WeakIdKeyDictionary()  # `SCORES`, `LEARNED` or `_Weights`

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A graph runs unwatched. Weights that enter one count as used."""

        def run(*args: Any) -> Any:
            with without_mode(self):
                self._confirm([self.marks.get(x) for x in args if isinstance(x, Tensor)])
                return compiled(*args)

        return run

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if mark := self._mark_after(operator, inputs):
            self.marks.update(dict.fromkeys((x for x in tree_leaves(result) if isinstance(x, Tensor)), mark))
        return result

    def _mark_after(self, operator: Any, inputs: list[Tensor]) -> object:
        name = operator.__name__.partition(".")[0]
        if name in NATIVE_LAYERS:
            self._confirm([_Weights.here(False)])
            return None
        if kernel := _kernel_of(operator, name):
            source, own_call, _ = current_caller(past_graphs=True)  # `flex_attention` makes one of its own
            if source and not own_call:
                note(FusedCall(source, kernel))
            return None
        marks = [SCORES if left_a_graph_as_scores(x) else self.marks.get(x) for x in inputs]
        if inputs and all(map(self._is_learned, inputs)):
            return LEARNED
        weights = next((x for x in marks if isinstance(x, _Weights)), None)
        is_sparse = any(x.layout not in (torch.strided, torch.jagged) for x in inputs)
        if name in PRODUCTS:
            if any(map(self._is_learned, inputs)):
                return None
            self._confirm([weights.as_sparse() if weights and is_sparse else weights])
            return None if weights else SCORES
        if name == SPARSE_SOFTMAX or (name in SOFTMAXES and SCORES in marks):
            return _Weights.here(is_sparse)
        return weights or (SCORES if SCORES in marks and "norm" not in name else None)

    def _is_learned(self, x: Tensor) -> bool:
        """A parameter, or such as its transpose."""
        return isinstance(x, torch.nn.Parameter) or self.marks.get(x) is LEARNED

    def _confirm(self, marks: Sequence[object]) -> None:
        for mark in marks:
            if isinstance(mark, _Weights):
                note(mark.finding)


def _kernel_of(operator: Any, name: str) -> str | None:
    if "scaled_dot_product" in name:
        return calls.SDPA
    return name if name == "flex_attention" else foreign_kernel(operator)


class _Weights:
    """The result of a softmax, and what to report if a product takes it."""

    def __init__(self, source: str, finding: Unseen | str) -> None:
        self.source, self.finding = source, finding

    @staticmethod
    def here(is_sparse: bool) -> _Weights | None:
        """None within our own direct calls, which report themselves."""
        source, own_call, code = current_caller()
        if not (source and code) or own_call or any(x.startswith(INTEGRATIONS) for x in calling_modules()):
            return None
        if is_sparse or is_under_disable():
            weights = _Weights(source, Unseen(source, "disabled", DISABLED))
            return weights.as_sparse() if is_sparse else weights
        return _Weights(source, skipped_function(code))

    def as_sparse(self) -> _Weights:
        return _Weights(self.source, Unseen(self.source, "sparse", SPARSE))
