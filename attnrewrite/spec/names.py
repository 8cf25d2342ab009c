"""A spec in a few words, for the report."""

from __future__ import annotations

from . import algebra as al
from . import linear
from .attention import AttentionSpec
from .expr import KEY, QUERY, SCORE, TRUE, Expr, const, find, var
from .masks import Band, fills, live, split_band
from .neighborhood import Window, recognise
from .text import show

CAUSAL = al.le(KEY, QUERY)
MAX_NESTING = 3  # of unions that are put in words


def describe(spec: AttentionSpec) -> str:
    """Finite fills count as masked."""
    mask = live(spec)
    if spec.jagged:
        words = _intersection(mask, None)
        return f"jagged & ({words})" if mask.op == "or" else f"jagged & {words}" if words else "jagged"
    if split_band(mask)[1] is not TRUE and (windows := recognise(mask, spec.hints.lengths)):
        return _neighborhood(windows)
    return _intersection(mask, spec.hints.lengths) or "none"


def formula(spec: AttentionSpec, sink: bool) -> str:
    """The result, without the mask."""
    logits = show(al.substitute(fills(spec).plain_score, {SCORE: var("(q . k)", "float")}))
    weights = f"softmax({logits}{', sink' * sink})" if spec.softmax else f"({logits})"
    weights = f"nan_to_num({weights})" if spec.zero_nan_rows else weights
    weights = weights if spec.gate is al.ONE else f"({weights} * {show(spec.gate)})"
    return f"{f'dropout({weights}, {spec.dropout:g})' if spec.dropout else weights} @ v"


def _neighborhood(windows: tuple[Window, ...]) -> str:
    def each(field: str) -> str:
        return " x ".join(str(getattr(window, field)) for window in windows)

    words = [f"{len(windows)}-D neighbourhood of {each('size')} in {each('length')}"]
    words += [
        f"{field} {each(field)}" for field in ("stride", "dilation") if any(getattr(x, field) > 1 for x in windows)
    ]
    words += [f"causal on axis {axis}" for axis, window in enumerate(windows) if window.causal]
    return ", ".join(words)


def _intersection(mask: Expr, lengths: tuple[int, int] | None, nesting: int = 0) -> str:
    band, rest = split_band(mask)
    words, unnamed = [] if band == Band() else [_band(band, lengths)], []
    for part in al.operands("and", rest) if rest is not TRUE else ():
        if part.op == "or" and nesting < MAX_NESTING:
            union = _union(part, lengths, nesting + 1)
            words.append(union if part is mask else f"({union})")
        elif name := _relation(part):
            words.append(name)
        else:
            unnamed.append(part)
    if unnamed:
        words.append(f"{'data' if find('load', *unnamed) else 'formula'}: {show(al.and_(*unnamed))}")
    return " & ".join(words)


def _union(mask: Expr, lengths: tuple[int, int] | None, nesting: int) -> str:
    parts, words = al.operands("or", mask), []
    for part in [x for x in parts if x.uses(KEY) and not x.uses(QUERY)]:
        tokens, mirrored = _tokens(part, lengths), al.substitute(part, {KEY: QUERY})
        if mirrored in parts:
            words.append(f"global tokens ({tokens})")
            parts.remove(mirrored)
        elif CAUSAL in parts and tokens.startswith("the first"):
            words.append(f"prefix-LM ({tokens})")
            parts.remove(CAUSAL)
        else:
            words.append(f"global keys ({tokens})")
        parts.remove(part)
    return " | ".join([_intersection(part, lengths, nesting) for part in parts] + words)


def _tokens(part: Expr, lengths: tuple[int, int] | None) -> str:
    """The keys for which a condition holds."""
    if excess := al.excess_of(part):
        if not (count := al.sub(al.add(KEY, const(1)), excess)).uses(KEY):
            return f"the first {show(count)}"
        if not (start := al.add(KEY, excess)).uses(KEY):
            return f"the last {show(al.sub(const(lengths[1]), start))}" if lengths else f"from {show(start)} on"
    return show(part)


def _relation(part: Expr) -> str | None:
    """Names a comparison of the same label on the key and on the query."""
    if part.op not in ("eq", "le") or part.args[0].kind != "int":
        return None
    difference = al.sub(*part.args)
    if part.op == "eq" and difference.op == "mod" and difference.args[0] in (al.sub(KEY, QUERY), al.sub(QUERY, KEY)):
        return f"dilation {show(difference.args[1])}"
    label = next((x for x in linear.terms(difference) if x.uses(KEY)), None)
    if label is None or label.uses(QUERY):
        return None
    ahead = al.sub(label, al.substitute(label, {KEY: QUERY}))
    if difference is not ahead and (part.op == "le" or difference is not al.neg(ahead)):
        return None
    if label.op == "load":
        return f"{'documents' if part.op == 'eq' else 'block-causal'} by {show(label)}"
    if label.op not in ("floordiv", "mod") or al.sub(label.args[0], KEY).variables:
        return None
    if label.op == "mod":
        return f"dilation {show(label.args[1])}" if part.op == "eq" else None
    return f"{'chunks' if part.op == 'eq' else 'block-causal in blocks'} of {show(label.args[1])}"


def _band(band: Band, lengths: tuple[int, int] | None) -> str:
    low, high = band.low, band.high
    if low is None:
        assert high is not None
        corner = " (bottom-right)" if lengths and high is const(lengths[1] - lengths[0]) else ""
        return "causal" if high is const(0) else f"causal, offset {show(high)}{corner}"
    if high is None:
        return f"band {show(low)} <= j - i"
    if high is const(0):
        return f"causal window of {show(al.sub(const(1), low))}"
    return f"band {show(low)} <= j - i <= {show(high)}"
