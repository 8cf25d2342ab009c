"""Describes a site for the report."""

from __future__ import annotations

import math
from dataclasses import replace

from torch import fx

from ..capture import calls
from ..capture.program import FLEX
from ..compat.symbols import hint
from ..compat.unbacked import depends_on_data
from ..patterns.matches import Match, State
from ..planning.planner import Plan
from ..report import Site
from ..spec import AttentionSpec, Operands, masks
from ..spec.evaluate import padded_extents, stored_like_scores
from ..spec.names import describe, formula
from ..spec.pictures import picture_of
from ..spec.products import further_products

STILL_QUADRATIC = "a mask or bias as large as the scores remains in memory"
STATISTICS = {"max": "largest score", "sum": "sum", "logsumexp": "logsumexp"}
ON_THE_MATH_PATH = "PyTorch runs this call on its math path, which stores the scores"
PRODUCTS_STORED = "the further products in its scores are stored, and not computed in the kernel"


def unmatched(node: fx.Node, reason: str, advice: str | None = None, fused: bool = False) -> Site:
    """`fused` says that the code holds no scores as it is."""
    source, module, code = calls.source_line(node), calls.module_path(node), calls.source_text(node)
    fused = fused or bool(node.meta.get(FLEX))
    return Site(source, False, None, None, reason, module=module, code=code, missed=not fused, advice=advice)


def on_the_math_path(site: Site) -> Site:
    return replace(site, missed=not site.rewritten, reason=f"{ON_THE_MATH_PATH}; {site.reason}")


def statistics_in_words(found: Match, state: State) -> str:
    names = dict.fromkeys(STATISTICS[x.row.kind] for x in state.reductions[1:])
    return f"also gives each row's {' and '.join(names)}" + f", in {found.call_count} calls" * (found.call_count > 1)


def planned(
    node: fx.Node, spec: AttentionSpec, operands: Operands, plan: Plan[object], score_bytes: int, remark: str
) -> Site:
    """`score_bytes` is the size of one score in the original, and 0 if that is fused."""
    shape, rewritten = tuple(map(hint, padded_extents(spec, operands))), plan.provider is not None
    stored = rewritten and not spec.jagged and stored_like_scores(spec, operands)
    count = rewritten * len(further_products(spec.score))
    computed = f"computes {count} further product{'s' * (count > 1)} in the kernel" if count else ""
    reason = "; ".join(filter(None, (plan.reason, computed, STILL_QUADRATIC if stored else "", remark * rewritten)))
    site = replace(
        unmatched(node, reason, plan.advice, rewritten or not score_bytes),
        rewritten=rewritten,
        kernel=plan.kernel,
        mask=describe(spec),
        alternatives=dict(plan.alternatives),
        formula=formula(spec, operands.sink is not None),
        shape=shape,
        bytes_avoided=max(0, math.prod(shape) * score_bytes - plan.held_bytes) * rewritten,
    )
    if any(map(depends_on_data, padded_extents(spec, operands))):  # the example does not show them
        return replace(site, shape=None, bytes_avoided=0)
    if None in (sizes := tuple(map(hint, operands.sizes))):
        return site
    picture = picture_of(masks.live(spec), shape[2], shape[3], sizes)
    return replace(
        site, picture=picture.rows, density=picture.density, density_is_bound=picture.is_bound or bool(spec.jagged)
    )
