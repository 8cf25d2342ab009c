"""The report as a table for a terminal. Every cell is plain text, so that nothing in it is read as markup."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import PurePath

from rich import box
from rich.console import Group
from rich.table import Table
from rich.text import Text

from .sites import Site, bytes_in_words, density_in_words, groups, headline, in_each, label

SHADES = " ░▒▓█"
ROWS, COLUMNS = 4, 8  # of the picture


def plain(text: str, style: str = "") -> Text:
    """Without the control characters that a terminal would obey."""
    return Text("".join(x if x.isprintable() or x == "\n" else "?" for x in text), style)


def table(sites: list[Site], sections: Mapping[str, list[str]], warnings: list[str]) -> Group:
    grid = Table(box=box.HORIZONTALS, show_lines=True, show_edge=False, pad_edge=False)
    for heading in ("sites", "", "mask", "outcome"):
        grid.add_column(heading, overflow="fold", min_width=None if heading else COLUMNS, no_wrap=not heading)
    for members in groups(sites):
        site = members[0]
        where = plain(f"{len(members)} x {label(members) or 'attention'}", "bold")
        mask = "\n".join(filter(None, (site.mask, density_in_words(site) and f"{density_in_words(site)} kept")))
        grid.add_row(
            where + plain(f"\n{PurePath(site.source).name}", "not bold"), _shaded(site), plain(mask), _outcome(members)
        )
    remarks = [plain(f"{title}: {line}") for title, lines in sections.items() for line in lines]
    remarks += [plain(f"warning: {x}", "yellow") for x in warnings]
    return Group(*([grid] if sites else []), plain(headline(sites), "bold"), *remarks)


def _outcome(members: list[Site]) -> Text:
    site = members[0]
    verdict = plain(site.kernel or "left alone", "green" if site.rewritten else "red" if site.missed else "")
    saving = f", avoids {bytes_in_words(site.bytes_avoided)} of scores{in_each(members)}" if site.bytes_avoided else ""
    return Text.assemble(verdict, plain(f"{saving}\n{site.reason}"))


def _shaded(site: Site) -> Text:
    if not site.picture:
        return Text()

    def parts(length: int, count: int) -> list[range]:
        return [
            range(n * length // count, max(n * length // count + 1, (n + 1) * length // count)) for n in range(count)
        ]

    def shade(cells: list[str]) -> str:
        total = sum(map(int, cells))
        return SHADES[total and 1 + 3 * total // (9 * len(cells))]

    rows, columns = parts(len(site.picture), ROWS), parts(len(site.picture[0]), COLUMNS)
    return Text("\n".join("".join(shade([site.picture[i][j] for i in r for j in c]) for c in columns) for r in rows))
