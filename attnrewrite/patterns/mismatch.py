"""Why a candidate is not rewritten."""

from __future__ import annotations

from torch import fx

from ..capture import calls


class Mismatch(Exception):
    """Names the operator that stands in the way, and what the user could change."""

    def __init__(self, node: fx.Node, problem: str, advice: str = "") -> None:
        blocker = f"`{calls.name_of(node)}` at {calls.source_line(node)} {problem}"
        super().__init__(f"{blocker}; {advice}" if advice else blocker)
