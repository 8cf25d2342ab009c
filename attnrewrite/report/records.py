"""The report, and its text and JSON forms."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass, field
from typing import Any

from .sites import Site, groups, headline

FORMAT = 1
NOTHING_FOUND = (
    "no attention was found. It must be written as product, softmax, product within one graph; calls of "
    "scaled_dot_product_attention without a mask are fused already, and are not listed"
)


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        sites = [asdict(site) for site in self.sites]
        return json.dumps({"format": FORMAT, "sites": sites, "warnings": all_warnings(self)}, indent=2)

    @staticmethod
    def from_json(text: str | bytes) -> Report:
        try:
            data = json.loads(text)
            if data["format"] > FORMAT:
                raise ValueError(
                    f"its format is {data['format']}, and this release reads {FORMAT}; upgrade attnrewrite"
                )
            if data["format"] != FORMAT or not isinstance(data["warnings"], list):
                raise ValueError("it is in no format that attnrewrite has written")
            warnings = [x for x in data["warnings"] if x != NOTHING_FOUND]
            return Report([Site(**{k: _frozen(v) for k, v in site.items()}) for site in data["sites"]], warnings)
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read this report: {problem}") from error

    def to_html(self) -> str:
        """One page that loads nothing else."""
        from .page import page

        return page(self.sites, all_warnings(self))

    def __rich__(self) -> Any:
        from .table import table

        return table(self.sites, all_warnings(self))

    def __str__(self) -> str:
        lines = [f"  {len(members)} x {members[0]}" for members in groups(self.sites)]
        return "\n".join(
            [f"attnrewrite: {headline(self.sites)}", *lines, *(f"  warning: {x}" for x in all_warnings(self))]
        )


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def all_warnings(report: Report) -> list[str]:
    return report.warnings or ([] if report.sites else [NOTHING_FOUND])
