"""What a report lists beside its sites."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

Cause = Literal["disabled", "sparse", "backward", "mixed heads", "eager layer", "opaque"]


@dataclass(frozen=True)
class FusedCall:
    """Code that calls an attention kernel itself, and so needs no rewrite."""

    source: str  # `file:line` of the call
    call: str  # such as `scaled_dot_product_attention` or `attnrewrite.functional.attention`
    kernel: str | None = None  # that ran; known for our own calls outside a graph
    module: str | None = None

    def __str__(self) -> str:
        return f"{self.source}: calls {self.call}" + (f", which ran on {self.kernel}" if self.kernel else "")


@dataclass(frozen=True)
class Unseen:
    """Code that the pass could not reach."""

    source: str
    cause: Cause
    reason: str
    is_attention: bool = True  # False if nothing is known of what the code computes

    def __str__(self) -> str:
        return f"{self.source}: {self.reason}"


@dataclass(frozen=True)
class Timing:
    """Of one site, which stands for its group of identical layers."""

    source: str
    modules: str  # such as `layers.*.attention`
    count: int  # of the sites in the group
    shape: tuple[int, ...] | None
    device: str
    compiler: str  # of both versions
    with_backward: bool
    before_ms: float
    after_ms: float

    def __str__(self) -> str:
        where = f"{self.count} x {self.modules or 'attention'} at {self.source}"
        where += f" ({' x '.join(map(str, self.shape))} scores)" if self.shape else ""
        passes = "forward and backward" if self.with_backward else "forward"
        times = f"{self.before_ms:,.3f} ms before and {self.after_ms:,.3f} ms after"
        return f"{where}: {times}{' for each' * (self.count > 1)}, {passes}, {self.compiler} on {self.device}"


@dataclass(frozen=True)
class Precision:
    """What became of the option `precision="8bit"` at one site."""

    source: str
    module: str | None
    error: float | None  # against half precision in the worst head, as a share of its norm; None if not measured
    bound: float
    objection: str | None  # why it runs in half precision; None if it runs in 8 bits

    def __str__(self) -> str:
        outcome = f"stays in half precision, as {self.objection}" if self.objection else "runs in 8 bits"
        measured = "" if self.error is None else f"; error {self.error:.1%}, bound {self.bound:.0%}"
        return f"{self.module or 'attention'} at {self.source}: {outcome}{measured}"
