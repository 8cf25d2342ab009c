"""What happened to each attention, and its text and JSON forms."""

from __future__ import annotations

import json
import re
from collections import defaultdict
from dataclasses import asdict, dataclass, field, replace
from typing import Any

FORMAT = 1
NOTHING_FOUND = (
    "no attention was found. It must be written as product, softmax, product within one graph; calls of "
    "scaled_dot_product_attention without a mask are fused already, and are not listed"
)


@dataclass(frozen=True)
class Site:
    """One attention in one compiled graph."""

    source: str  # `file:line` of the softmax or activation
    rewritten: bool
    kernel: str | None
    mask: str | None  # None if the site was not understood
    reason: str  # for the choice of kernel, or for leaving the site alone
    alternatives: dict[str, str] = field(default_factory=dict, hash=False)  # why each other kernel was not taken
    module: str | None = None
    code: str | None = None  # that line of the source
    missed: bool = False  # it still holds its scores
    advice: str | None = None
    formula: str | None = None
    shape: tuple[int, ...] | None = None  # batch, heads, queries and keys of the example
    picture: tuple[str, ...] | None = None  # a digit for each cell of the mask: 0 if it is empty, 9 if it is full
    density: float | None = None
    density_is_bound: bool = False  # data may mask more than `picture` and `density` show
    bytes_avoided: int = 0

    def __str__(self) -> str:
        outcome = f"rewritten to {self.kernel}" if self.rewritten else "left alone"
        return f"{self.source}: {outcome}{f' [mask: {self.mask}]' if self.mask else ''}: {self.reason}"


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

        return page(self)

    def __rich__(self) -> Any:
        from .table import table

        return table(self)

    def __str__(self) -> str:
        lines = [f"  {len(members)} x {members[0]}" for members in groups(self)]
        return "\n".join([f"attnrewrite: {headline(self)}", *lines, *(f"  warning: {x}" for x in all_warnings(self))])


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value


def all_warnings(report: Report) -> list[str]:
    return report.warnings or ([] if report.sites else [NOTHING_FOUND])


def headline(report: Report) -> str:
    return f"{sum(site.rewritten for site in report.sites)} of {len(report.sites)} attention sites rewritten"


def groups(report: Report) -> list[list[Site]]:
    """The sites that differ only in the numbers within their module's path."""
    found = defaultdict(list)
    for site in report.sites:
        found[replace(site, module=_without_numbers(site.module))].append(site)
    return list(found.values())


def _without_numbers(path: str | None) -> str | None:
    return path and re.sub(r"\d+", "*", path)


def label(group: list[Site]) -> str:
    """The modules of a group, such as `layers.*.attention`."""
    paths = [re.split(r"(\d+)", site.module or "") for site in group]
    return "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*paths, strict=True))


def density_in_words(site: Site) -> str:
    return "" if site.density is None else f"{'at most ' * site.density_is_bound}{100 * site.density:.3g}%"


def bytes_in_words(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
