"""Libraries take one sink for each head, where a spec has one for each row."""

from __future__ import annotations

from torch import Tensor

from ...compat.symbols import always


def is_one_for_each_head(sink: Tensor) -> bool:
    return all(always(sink.size(n) == 1) or always(sink.stride(n) == 0) for n in (0, 2))
