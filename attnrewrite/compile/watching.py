"""For `explain`: follows the operators that run outside any graph, and reports the attention among them."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from ..capture import calls
from ..capture.math_path import is_dense_on_cpu
from ..compat.dispatch import TorchDispatchMode, without_mode
from ..compat.frames import calling_modules, is_under_disable
from ..compat.sdpa import chooses_math_on_cpu
from ..compat.trees import tree_leaves
from ..report import FusedCall, Unseen, note
from ..report.callers import INTEGRATIONS, current_caller
from .fused_calls import foreign_kernel
from .splits import left_a_graph_as_scores, skipped_function

PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "matmul", "einsum", "linear", "sparse_sampled_addmm", "_sparse_addmm"}
PRODUCTS |= {"_sparse_mm", "_sparse_sparse_matmul"}
SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "exp", "exp_", "exp2", "exp2_"}
ACTIVATIONS = {"sigmoid", "sigmoid_", "silu", "silu_", "relu", "relu_"}
ADD_TO_A_PRODUCT = {"addmm", "baddbmm", "sparse_sampled_addmm", "_sparse_addmm"}  # their first argument
NATIVE_LAYERS = {"_native_multi_head_attention", "_transformer_encoder_layer_fwd"}
SPARSE_SOFTMAX = "_sparse_softmax"
SCORES, LEARNED = "scores", "learned"
DISABLED = "this attention runs under `torch.compiler.disable`, and so outside any graph"
DOUBT = (
    "code under `torch.compiler.disable` chains two products here, as attention does, "
    "but with no softmax or activation that attnrewrite knows between them"
)
SPARSE = (
    "this attention uses sparse tensors, which Dynamo does not capture; "
    "`attnrewrite.functional.sparse_attention` fuses a softmax over a sparse mask"
)


class Watcher(TorchDispatchMode):
    """An attention is a product of two activations, a softmax or activation of that, and a product with the result."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Any) -> None:
        super().__init__()
        self.marks = WeakIdKeyDictionary()  # `SCORES`, `LEARNED` or `_Weights`
        self.activations = WeakIdKeyDictionary()  # the tensors that the model has been given, or has computed
        self.doubts: list[Unseen] = []  # of disabled code that may be an attention of another form
        self._add_activations(inputs)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    def around(self, compiled: Callable[..., Any]) -> Callable[..., Any]:
        """A graph runs unwatched. Weights that enter one count as used."""

        def run(*args: Any) -> Any:
            with without_mode(self):
                self._confirm([self.marks.get(x) for x in args if isinstance(x, Tensor)])
                outputs = compiled(*args)
            self._add_activations(outputs)
            return outputs

        return run

    def __torch_dispatch__(
        self, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        result = operator(*args, **(kwargs or {}))
        inputs = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if _takes_math_path(operator, args, kwargs or {}):
            self._confirm([_Weights.here(False)])
        elif mark := self._mark_after(operator, inputs):
            self.marks.update(dict.fromkeys((x for x in tree_leaves(result) if isinstance(x, Tensor)), mark))
        self._add_activations(result)
        return result

    def _add_activations(self, values: Any) -> None:
        self.activations.update(dict.fromkeys((x for x in tree_leaves(values) if isinstance(x, Tensor)), True))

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
            if any(map(self._is_learned, inputs[1:] if name in ADD_TO_A_PRODUCT else inputs)):
                return None
            if not weights and SCORES in marks:
                self._doubt()
            self._confirm([weights.as_sparse() if weights and is_sparse else weights])
            return None if weights else SCORES
        if name == SPARSE_SOFTMAX or (name in SOFTMAXES and SCORES in marks):
            return _Weights.here(is_sparse)
        if name in ACTIVATIONS and SCORES in marks and not weights:
            return _Weights.here(is_sparse)
        return weights or (SCORES if SCORES in marks and "norm" not in name else None)

    def _is_learned(self, x: Tensor) -> bool:
        """A parameter, a matrix from before the call such as a buffer, or such as the transpose of either."""
        is_stored = x.ndim <= 2 and x.layout == torch.strided and x not in self.activations
        return is_stored or isinstance(x, torch.nn.Parameter) or self.marks.get(x) is LEARNED

    def _doubt(self) -> None:
        source, own_call, _ = current_caller()
        if source and not own_call and is_under_disable() and all(x.source != source for x in self.doubts):
            self.doubts.append(Unseen(source, "disabled", DOUBT, False))

    def _confirm(self, marks: Sequence[object]) -> None:
        for mark in marks:
            if isinstance(mark, _Weights):
                note(mark.finding)


def _takes_math_path(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """SDPA arrives whole only in inference mode."""
    is_sdpa = operator is torch.ops.aten.scaled_dot_product_attention.default
    return is_sdpa and all(map(is_dense_on_cpu, args[:3])) and chooses_math_on_cpu(*args, **kwargs)


def _kernel_of(operator: Any, name: str) -> str | None:
    if "scaled_dot_product" in name:
        return calls.SDPA
    return name if name == "flex_attention" else foreign_kernel(operator)


class _Weights:
    """The result of a softmax or activation, and what to report if a product takes it."""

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
