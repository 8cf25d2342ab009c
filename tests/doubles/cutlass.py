"""The scalars of the CuTe DSL. Each holds a tensor, so that one call computes a formula for all pairs.

It is stricter than the DSL: operands must have one type, and an index must be in bounds.
"""

import math
import operator
from functools import partial, partialmethod
from types import SimpleNamespace

import torch


class Numeric:
    def __init__(self, x):
        x = x.value if isinstance(x, Numeric) else x
        self.value = x.to(self.dtype) if torch.is_tensor(x) else torch.tensor(x, dtype=self.dtype)

    def ir_value(self):
        return self

    def __bool__(self):
        raise TypeError("the value is not known while tracing")

    def __neg__(self):
        return type(self)(-self.value)

    def apply(self, function, other):
        assert type(self) is type(other)
        assert (self.dtype == torch.bool) == (function in (operator.and_, operator.or_))
        return _scalar(function(self.value, other.value))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "lt", "le", "eq", "ne", "and_", "or_"):
    setattr(Numeric, f"__{_name.rstrip('_')}__", partialmethod(Numeric.apply, getattr(operator, _name)))
Numeric.__mod__ = partialmethod(Numeric.apply, torch.fmod)
_DTYPES = torch.bool, torch.int8, torch.int16, torch.int32, torch.int64, torch.float16, torch.bfloat16, torch.float32
_TYPES = {dtype: type(str(dtype), (Numeric,), {"dtype": dtype}) for dtype in _DTYPES}
Boolean, Int8, Int16, Int32, Int64, Float16, BFloat16, Float32 = _TYPES.values()


def _scalar(x):
    return _TYPES[x.dtype](x)


def select_(condition, a, b):
    assert type(condition) is Boolean and type(a) is type(b)
    return _scalar(torch.where(condition.value, a.value, b.value))


class Vector(list):
    def __init__(self, lanes, kind):
        super().__init__(lanes)
        self.shape, self.kind = (len(self),), kind

    def load(self):
        assert all(type(x) is self.kind for x in self)
        return self


class Auxiliary:
    def __init__(self, tensor):
        assert tensor.ndim and tensor.stride().count(1) <= 1 and not tensor.requires_grad
        self.tensor = tensor

    def __getitem__(self, index):
        index = [Int64(x).value for x in (index if isinstance(index, tuple) else [index])]
        assert all(0 <= x.min() <= x.max() < n for x, n in zip(index, self.tensor.shape, strict=True))
        return _scalar(self.tensor[tuple(index)])


def _unary(function, x, approx=False):
    assert type(x) is Float32
    return Float32(function(x.value))


def _extreme(with_nan, without_nan, a, b, propagate_nan=False):
    return a.apply(with_nan if propagate_nan else without_nan, b)


cute = SimpleNamespace(
    size=math.prod,
    make_rmem_tensor=lambda shape, kind: Vector([None] * math.prod(shape), kind),
    math=SimpleNamespace(
        div=lambda a, b, full=False: a / b,
        min=partial(_extreme, torch.minimum, torch.fmin),
        max=partial(_extreme, torch.maximum, torch.fmax),
        **{name: partial(_unary, getattr(torch, name)) for name in ("abs", "exp", "log", "sqrt", "tanh")},
    ),
)
