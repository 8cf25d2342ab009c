"""A tensor whose elements are computed only if an operator reads them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .tensors import was_written
from .trees import tree_map_only


class Recipe:
    """`source` is whatever `compute` makes the elements from."""

    def __init__(self, source: Any, compute: Callable[[Any], Tensor]) -> None:
        self.source, self.compute = source, compute
        self.result: Tensor | None = None

    def elements(self) -> Tensor:
        if self.result is None:
            self.result = self.compute(self.source)
        return self.result


class Deferred(Tensor):
    """To every operator it is the contiguous tensor that its recipe gives. Their results are plain tensors."""

    recipe: Recipe
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, recipe: Recipe, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Deferred:
        self = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        self.recipe = recipe
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        if op is torch.ops.aten.detach.default:  # as an activation checkpoint does to its inputs
            return cls(args[0].recipe, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = tree_map_only(cls, lambda x: x.recipe.elements(), (args, kwargs or {}))
        return op(*args, **kwargs)

    def source(self) -> Any:
        """That of the recipe, or None if the elements may have been edited since."""
        return None if self.recipe.result is not None and was_written(self) else self.recipe.source

    def plain(self) -> Tensor:
        return self.view(self.shape)

    def tolist(self) -> list[Any]:
        return self.plain().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        return self.plain().numpy(force=force)

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.plain().__reduce_ex__(protocol)

    def __deepcopy__(self, memo: Any) -> Tensor:
        return self.clone()

    def __repr__(self, *, tensor_contents: Any = None) -> Any:  # type: ignore[override]
        return repr(self.plain())
