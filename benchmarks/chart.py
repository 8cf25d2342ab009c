"""Draws rows of `workload`, `mode` and `speedup`, as the benchmarks write them with --json, as an SVG."""

import argparse
import json
import math
from html import escape
from pathlib import Path
from typing import Any

# The page's theme need not be the browser's, so the colours have to suit both white and black.
INK, MODES = "#757d87", {"infer": ("inference", "#2f81f7"), "train": ("training", "#db6d28")}
WIDTH, TOP, PITCH, BAR, MARGIN = 760, 58, 32, 12, 46
TITLE = "Speed over the fastest correct rival"


def text(x: float, y: float, words: str, anchor: str = "start", style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y}" text-anchor="{anchor}" {style}>{escape(words)}</text>'


def box(x: float, y: float, width: float, height: float, fill: str, opacity: float = 1) -> str:
    return f'<rect x="{x:.1f}" y="{y}" width="{width:.1f}" height="{height}" fill="{fill}" opacity="{opacity}"/>'


def draw(rows: list[dict[str, Any]], title: str = TITLE) -> str:
    speedups = {(row["workload"], row["mode"]): row["speedup"] for row in rows}
    names, valid = list(dict.fromkeys(name for name, _ in speedups)), [x for x in speedups.values() if x]
    low, high = min([0.8, *valid]), max([2, *valid])
    left, bottom = 16 + 7 * max(map(len, names)), TOP + PITCH * len(names)

    def place(speedup: float) -> float:
        return left + MARGIN + (WIDTH - left - 2 * MARGIN) * math.log(speedup / low) / math.log(high / low)

    parts = [text(8, 20, title, style='font-size="15" font-weight="600"')]
    for i, (label, colour) in enumerate(MODES.values()):
        parts += [box(8 + 90 * i, 32, BAR, BAR, colour), text(25 + 90 * i, 42, label)]
    for tick in (2.0**n for n in range(math.ceil(math.log2(low)), math.floor(math.log2(high)) + 1)):
        line = box(place(tick) - 0.5, TOP - 4, 1, bottom - TOP + 4, INK, 1 if tick == 1 else 0.25)
        parts += [line, text(place(tick), bottom + 16, f"{tick:g}x", "middle")]
    for i, name in enumerate(names):
        parts.append(text(left, TOP + PITCH * i + BAR + 5, name.replace("_", " "), "end"))
        for j, (mode, (_, colour)) in enumerate(MODES.items()):
            if (speedup := speedups.get((name, mode))) is None:
                continue
            y, end = TOP + PITCH * i + (BAR + 1) * j, place(speedup or 1)
            label, loses = f"{speedup:.2f}x" if speedup else "failed", round(speedup, 2) < 1
            parts.append(box(min(end, place(1)), y, max(1, abs(end - place(1))), BAR, colour))
            parts.append(text(end + (-4 if loses else 4), y + 10, label, "end" if loses else "start", 'font-size="11"'))
    size = f'width="{WIDTH}" height="{bottom + 24}" viewBox="0 0 {WIDTH} {bottom + 24}"'
    font = f'font-family="Helvetica, Arial, sans-serif" font-size="13" fill="{INK}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size} {font}>', *parts, "</svg>\n"])


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="+", type=Path, help="JSON files; a later row replaces an earlier one")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--title", default=TITLE)
    args = parser.parse_args(argv)
    if not (rows := [row for path in args.rows for row in json.loads(path.read_text())]):
        parser.error("there are no rows to draw")
    args.output.write_text(draw(rows, args.title), encoding="utf-8")


if __name__ == "__main__":
    main()
