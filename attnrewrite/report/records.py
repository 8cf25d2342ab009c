"""The report, and its text and JSON forms."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from .entries import FusedCall, Precision, Timing, Unseen
from .sites import Site, groups, headline

FORMAT = 1
NOTHING_FOUND = "no attention was found"
NO_MATCH = f"{NOTHING_FOUND}. It must be written as product, softmax, product within one graph"
NO_GRAPH = (
    f"{NOTHING_FOUND}, as no graph reached attnrewrite: the model was never compiled with it, or Dynamo ran all of it "
    "eagerly. A method such as `generate()` goes around `torch.compile(model)`, but not around `model.compile()`"
)
ENTRIES = {"sites": Site, "fused": FusedCall, "unseen": Unseen, "timings": Timing, "precisions": Precision}


@dataclass
class Report:
    sites: list[Site] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    fused: list[FusedCall] = field(default_factory=list)
    unseen: list[Unseen] = field(default_factory=list)
    timings: list[Timing] = field(default_factory=list)
    graphs: int | None = None  # that reached the pass, if they were counted
    precisions: list[Precision] = field(default_factory=list)

    def to_json(self) -> str:
        return json.dumps({"format": FORMAT, **asdict(self), "warnings": all_warnings(self)}, indent=2)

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
            warnings = [x for x in data["warnings"] if not str(x).startswith(NOTHING_FOUND)]
            data = {"fused": [], "unseen": [], "timings": [], "precisions": [], "graphs": None} | data  # optional
            entries = {
                name: [kind(**{k: _frozen(v) for k, v in x.items()}) for x in data[name]]
                for name, kind in ENTRIES.items()
            }
            return Report(**entries, warnings=warnings, graphs=data["graphs"])
        except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
            problem = f"it lacks {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"cannot read this report: {problem}") from error

    def to_html(self) -> str:
        """One page that loads nothing else."""
        from .page import page

        return page(self.sites, sections(self), all_warnings(self))

    def __rich__(self) -> Any:
        from .table import table

        return table(self.sites, sections(self), all_warnings(self))

    def __str__(self) -> str:
        lines = [f"  {len(members)} x {members[0]}" for members in groups(self.sites)]
        lines += [f"  {title}: {line}" for title, section in sections(self).items() for line in section]
        return "\n".join(
            [f"attnrewrite: {headline(self.sites)}", *lines, *(f"  warning: {x}" for x in all_warnings(self))]
        )


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def sections(report: Report) -> dict[str, list[str]]:
    """The lines that follow the sites, by their titles."""
    titled: dict[str, Sequence[object]] = {
        "measured": report.timings,
        "precision": report.precisions,
        "already fused": report.fused,
        "not seen": report.unseen,
    }
    counted = {title: Counter(map(str, entries)) for title, entries in titled.items() if entries}
    return {title: [f"{n} x {x}" if n > 1 else x for x, n in lines.items()] for title, lines in counted.items()}


def all_warnings(report: Report) -> list[str]:
    if report.warnings or report.sites or report.fused or any(x.is_attention for x in report.unseen):
        return report.warnings
    return [NO_GRAPH if report.graphs == 0 else NO_MATCH]
