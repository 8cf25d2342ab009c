"""What happened to each attention, and its text and JSON forms."""

from __future__ import annotations

import json
from collections import Counter
from dataclasses import asdict, dataclass, field

FORMAT = 1


@dataclass(frozen=True)
class Site:
    """One attention in one compiled graph."""

    source: str  # `file:line` of the softmax or activation
    rewritten: bool
    kernel: str | None
    mask: str | None  # None if the site was not understood
    reason: str  # for the choice of kernel, or for leaving the site alone
    alternatives: dict[str, str] = field(default_factory=dict, hash=False)  # why each other kernel was not taken

    def __str__(self) -> str:
        outcome = f"rewritten to {self.kernel}" if self.rewritten else "left alone"
        return f"{self.source}: {outcome}{f' [mask: {self.mask}]' if self.mask else ''}: {self.reason}"


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, "sites": [asdict(site) for site in self.sites]}, indent=2)

    def __str__(self) -> str:
        if not self.sites:
            return "attnrewrite: no attention found (only graphs compiled while recording are reported)"
        heading = (
            f"attnrewrite: {sum(site.rewritten for site in self.sites)} of {len(self.sites)} attention sites rewritten"
        )
        return "\n".join([heading, *(f"  {count} x {site}" for site, count in Counter(map(str, self.sites)).items())])
