"""Why a candidate is not rewritten."""

from __future__ import annotations

from torch import fx

from ..capture import calls
from .advice import Advice


class Mismatch(Exception):
    """Names the operator that stands in the way, and what the user could change."""

    def __init__(self, node: fx.Node, problem: str, advice: Advice | None = None) -> None:
        blocker = f"`{calls.name_of(node)}` at {calls.source_line(node)} {problem}"
        super().__init__(f"{blocker}; {advice}" if advice else blocker)
        self.advice = advice and advice.value


class Unfusable(Mismatch):
    """Raised for a mask, bias or gate that would give wrong results even if the kernel loaded it as data."""


class ImpreciseState(Mismatch):
    """The code reads as a kernel's state, which would not be as exact. That says more than why it is no softmax."""


class MovedScores(Mismatch):
    """The scores are cut, or overwritten in part. What the user could change depends on the kind of attention."""

    def __init__(self, node: fx.Node, problem: str, advice: Advice | None) -> None:
        super().__init__(node, problem, advice)
        self.node, self.problem = node, problem


class Unproven(Mismatch):
    """A stored program cannot be compiled anew for other shapes, so nothing may be assumed of its dynamic sizes."""

    def __init__(self, condition: object) -> None:
        self.advice = Advice.FIX_THE_SIZE.value
        Exception.__init__(self, f"it would have to rely on the example's value of `{condition}`; {self.advice}")
