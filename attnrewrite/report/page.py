"""The report as one HTML page. It is built as a tree, so names and source text are always escaped."""

from __future__ import annotations

from collections.abc import Mapping
from importlib import resources
from itertools import groupby
from xml.etree.ElementTree import Element, SubElement, tostring

from .sites import Site, bytes_in_words, density_in_words, groups, headline, in_each, label

POLICY = "default-src 'none'; style-src 'unsafe-inline'"
AS_CODE = ("source", "formula", "code")


def page(sites: list[Site], sections: Mapping[str, list[str]], warnings: list[str]) -> str:
    root = Element("html", lang="en")
    head, body = SubElement(root, "head"), SubElement(root, "body")
    SubElement(head, "meta", charset="utf-8")
    SubElement(head, "meta", name="viewport", content="width=device-width, initial-scale=1")
    SubElement(head, "meta", {"http-equiv": "Content-Security-Policy"}, content=POLICY)
    _add(head, "title", f"attnrewrite: {headline(sites)}")
    _add(head, "style", resources.files(__package__).joinpath("page.css").read_text())
    header = SubElement(body, "header")
    _add(header, "h1", headline(sites))
    if avoided := max((site.bytes_avoided for site in sites), default=0):
        _add(header, "p", f"attnrewrite avoids up to {bytes_in_words(avoided)} of scores in a site, at these shapes.")
    for warning in warnings:
        _add(body, "p", f"Warning: {warning}", "warning")
    for members in sorted(groups(sites), key=lambda members: not members[0].missed):
        _add_group(body, members)
    for title, lines in sections.items():
        part = _add(_add(body, "section"), "div")
        _add(part, "h2", title.capitalize())
        listing = _add(part, "ul")
        for line in lines:
            _add(listing, "li", line)
    return f"<!DOCTYPE html>\n{tostring(root, 'unicode', method='html')}\n"


def _add(parent: Element, tag: str, text: str = "", kind: str = "") -> Element:
    child = SubElement(parent, tag, {"class": kind} if kind else {})
    child.text = text
    return child


def _add_group(body: Element, members: list[Site]) -> None:
    site = members[0]
    section = _add(body, "section", kind="rewritten" if site.rewritten else "missed" * site.missed)
    facts = _add(section, "div")
    count = f"{len(members)} x " if len(members) > 1 else ""
    title = _add(facts, "h2", f"{count}{label(members) or 'attention'}: ")
    _add(title, "span", f"rewritten to {site.kernel}" if site.rewritten else "left alone")
    shape = "batch {}, {} heads, {} queries, {} keys".format(*site.shape) if site.shape else None
    rows = {"source": site.source, "code": site.code, "formula": site.formula, "mask": site.mask, "shape": shape}
    rows["scores avoided"] = f"{bytes_in_words(site.bytes_avoided)}{in_each(members)}" if site.bytes_avoided else None
    rows |= {"why": site.reason.removesuffix(f"; {site.advice}"), "what to change": site.advice}
    _add_list(facts, rows)
    if site.alternatives:
        details = _add(facts, "details")
        _add(details, "summary", "why not the other kernels")
        _add_list(details, site.alternatives)
    if site.picture:
        _add_picture(section, site, site.picture)


def _add_list(parent: Element, rows: Mapping[str, str | None]) -> None:
    listing = _add(parent, "dl")
    for name, text in rows.items():
        if text:
            _add(listing, "dt", name)
            _add(_add(listing, "dd"), "code" if name in AS_CODE else "span", text)


def _add_picture(section: Element, site: Site, rows: tuple[str, ...]) -> None:
    figure = _add(section, "figure")
    frame = {
        "viewBox": f"0 0 {len(rows[0])} {len(rows)}",
        "preserveAspectRatio": "none",
        "shape-rendering": "crispEdges",
    }
    svg = SubElement(figure, "svg", frame, role="img")
    _add(svg, "title", "the mask: queries run down, keys across")
    for y, row in enumerate(rows):
        x = 0
        for digit, run in groupby(row):
            width = len(list(run))
            if digit != "0":
                place = {"x": x, "y": y, "width": width, "height": 1, "opacity": f"{(1 + int(digit)) / 10:g}"}
                SubElement(svg, "rect", {name: str(value) for name, value in place.items()})
            x += width
    _add(figure, "figcaption", f"{density_in_words(site)} kept")
