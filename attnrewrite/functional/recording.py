"""Records what a `mask_mod` or a `score_mod` does, in a form that Dynamo can trace and that serves as a cache key.

Its arguments are tensors without elements, so nothing is computed, and all that derives from them has none either.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

MaskMod = Callable[..., Tensor]
ScoreMod = Callable[..., Tensor]
# ("step", n), where the indices and any score come first; ("tensor", n); ("number", n); or ("other", value)
Reference = tuple[str, Any]
Step = tuple[str, torch.dtype, tuple[Reference, ...], tuple[tuple[str, Reference], ...]]  # name, result, arguments
KEYWORDS = ("min", "max", "rounding_mode", "dtype", "inplace")
CHOICES = ("__bool__", "__int__", "__index__", "__float__", "item", "tolist")
MAX_STEPS = 1500  # a longer function would take a kernel too long to build


class Recording(NamedTuple):
    steps: tuple[Step, ...]
    result: Reference
    tensors: list[Tensor]
    numbers: list[int | float]
    scoring: bool  # whether it is of a `score_mod`


class _Unknown(Exception):
    """A function that cannot be recorded."""


class Recorder(torch.overrides.TorchFunctionMode):
    def __init__(self, device: torch.device, names: Sequence[str], scoring: bool = False) -> None:
        """`names` are the functions that can be recorded."""
        super().__init__()
        self.values = [torch.empty(0, dtype=torch.int64, device=device) for _ in range(4)]
        if scoring:
            self.values.append(torch.empty(0, dtype=torch.float32, device=device))
        self.references: dict[Tensor, Reference] = {x: ("step", n) for n, x in enumerate(self.values)}
        self.names, self.scoring = names, scoring
        self.subject = "score_mod" if scoring else "mask_mod"
        self.steps: list[Step] = []
        self.tensors: list[Tensor] = []
        self.numbers: list[int | float] = []
        self.missed = False  # Dynamo ran a function past this mode, as some versions do with Python's `abs`
        self.obstacle = (
            "Python's `abs(x)`, which torch.compile hides, in place of `x.abs()`"  # if there is no recording
        )

    def record(self, function: MaskMod) -> Recording | None:
        try:
            with self:
                result = function(*self.values[4:], *self.values[:4])
        except _Unknown:
            return None
        found = result.dtype if isinstance(result, Tensor) else type(result).__name__
        if not isinstance(result, Tensor) or not (result.is_floating_point() if self.scoring else found == torch.bool):
            wanted = "floating-point" if self.scoring else "boolean"
            raise TypeError(f"{self.subject} must return a {wanted} tensor, not {found}")
        reference = self._refer(result)
        if self.missed:
            return None
        return Recording(tuple(self.steps), reference, self.tensors, self.numbers, self.scoring)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = f"{function.__name__}", kwargs or {}  # Dynamo has no methods for the name itself
        flat = [y for x in args for y in (x if isinstance(x, tuple | list) else (x,))]
        tensors = [x for x in (*flat, *kwargs.values()) if isinstance(x, Tensor)]
        if name == "__get__" or all([x.numel() != 0 for x in tensors]):  # noqa: C419, for Dynamo
            return function(*args, **kwargs)
        if name in CHOICES:
            raise TypeError(f"{self.subject} gets tensors: use & | ~ and torch.where in place of and, or, not and if")
        indexes, name = name == "__getitem__", name.strip("_")
        whole = [x for x in tensors[1 if indexes else 0 :] if x.numel() != 0 and x.ndim > 0]
        if name not in self.names or whole or [key for key in kwargs if key not in KEYWORDS]:
            self.obstacle = (
                f"`{name}` on a whole tensor" if whole else f"`{name}` with keywords" if kwargs else f"`{name}`"
            )
            raise _Unknown
        if len(self.steps) >= MAX_STEPS:
            self.obstacle = "so many steps"
            raise _Unknown
        if name == "where" and function is not torch.where:  # the method's condition comes second
            flat = [*flat[1:2], *flat[:1], *flat[2:]]
        arguments, named = [self._refer(x) for x in flat], [(key, self._refer(x)) for key, x in kwargs.items()]
        result = args[0].new_empty(0) if indexes else function(*args, **kwargs)
        self.steps.append((name, result.dtype, tuple(arguments), tuple(named)))
        self.references[result] = "step", len(self.values)  # an in-place step gives a known tensor a new value
        self.values.append(result)
        return result

    def _refer(self, x: Any) -> Reference:
        if x is None or isinstance(x, bool | str | torch.dtype):
            return "other", x
        if isinstance(x, int | float | torch.SymInt | torch.SymFloat):
            self.numbers.append(x)  # type: ignore[arg-type]
            return "number", len(self.numbers) - 1
        if not isinstance(x, Tensor):
            self.obstacle = f"a {type(x).__name__} as an argument"
            raise _Unknown
        if x not in self.references:
            self.missed = self.missed or x.numel() == 0
            self.references[x] = "tensor", len(self.tensors)
            self.tensors.append(x)
        return self.references[x]
