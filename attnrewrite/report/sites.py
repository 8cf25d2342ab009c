"""What happened to one attention, and the wording that all forms of the report share."""

from __future__ import annotations

import re
from collections import defaultdict
from dataclasses import dataclass, field, replace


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


def headline(sites: list[Site]) -> str:
    return f"{sum(site.rewritten for site in sites)} of {len(sites)} attention sites rewritten"


def groups(sites: list[Site]) -> list[list[Site]]:
    """The sites that differ only in the numbers within their module's path."""
    found = defaultdict(list)
    for site in sites:
        found[replace(site, module=_without_numbers(site.module))].append(site)
    return list(found.values())


def _without_numbers(path: str | None) -> str | None:
    return path and re.sub(r"\d+", "*", path)


def label(group: list[Site]) -> str:
    """The modules of a group, such as `layers.*.attention`, or `model[*]` for the children of a sequence."""
    paths = [re.split(r"(\d+)", site.module or "") for site in group]
    path = "".join(parts[0] if len(set(parts)) == 1 else "*" for parts in zip(*paths, strict=True))
    return re.sub(r"^(\d+|\*)(?=\.|$)", r"model[\1]", path)


def in_each(group: list[Site]) -> str:
    """Follows an amount that holds for each site of the group."""
    return " in each" if len(group) > 1 else ""


def density_in_words(site: Site) -> str:
    return "" if site.density is None else f"{'at most ' * site.density_is_bound}{100 * site.density:.3g}%"


def bytes_in_words(count: float) -> str:
    power = min(max(int(count).bit_length() - 1, 0) // 10, 4)
    return f"{count / 1024**power:.{1 if power else 0}f} {('B', 'KiB', 'MiB', 'GiB', 'TiB')[power]}"
