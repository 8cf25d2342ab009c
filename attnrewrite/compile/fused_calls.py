"""Lists the calls of attention kernels that a graph holds as it is."""

from __future__ import annotations

import re
from collections.abc import Iterable

from torch import fx

from ..capture import calls
from ..compat.operators import Operator, OperatorPacket
from ..patterns import stores_scores
from ..report import FusedCall, Site, Unseen
from ..report.callers import FUNCTIONAL, public_name

OF_TORCH = {calls.SDPA, "flex_attention", "multi_head_attention_forward"}
OF_OTHERS = re.compile(r"attn|attention|fmha|natten|flash", re.IGNORECASE)
OPAQUE = "stores its scores here, and could not be traced, as with tensor subclasses"
OWN_FRAME = re.compile(r'attnrewrite[/\\]functional[/\\](\w+)\.py", line \d+, in (\w+)')


def find_fused_calls(module: fx.GraphModule) -> list[FusedCall]:
    """Takes the graph before it is rewritten."""
    named = ((node, kernel_called(node)) for graph in calls.graphs_of(module) for node in graph.nodes)
    return [FusedCall(calls.source_line(x), name, module=calls.module_path(x)) for x, name in named if name]


def find_unfused_calls(module: fx.GraphModule) -> list[Unseen]:
    """PyTorch's attention functions that store their scores. Those that the pass can look into become sites."""
    found = (node for graph in calls.graphs_of(module) for node in graph.nodes if stores_scores(node))
    return [Unseen(calls.source_line(x), "opaque", f"`{calls.name_of(x)}` {OPAQUE}") for x in found]


def other_than(sites: Iterable[Site], found: list[FusedCall]) -> list[FusedCall]:
    """A call that the pass has considered is a site, and is not listed twice."""
    places = {(site.source, site.module) for site in sites}
    return [x for x in found if (x.source, x.module) not in places]


def kernel_called(node: fx.Node) -> str | None:
    if node.op != "call_function" or stores_scores(node):
        return None
    if calls.name_of(node) in OF_TORCH:
        return calls.name_of(node)
    if isinstance(node.target, Operator | OperatorPacket):
        return foreign_kernel(node.target)
    if (getattr(node.target, "__module__", None) or "").startswith(FUNCTIONAL) and "attend" in calls.name_of(node):
        frame = OWN_FRAME.search(node.meta.get("stack_trace") or "")
        return public_name(f"{FUNCTIONAL}.{frame[1]}", frame[2]) if frame else FUNCTIONAL
    return None


def foreign_kernel(operator: object) -> str | None:
    """Another library's operator counts by its name."""
    library, _, name = str(operator).removesuffix(".default").partition(".")
    return f"{library}.{name}" if library not in ("aten", "attnrewrite") and OF_OTHERS.search(library + name) else None
