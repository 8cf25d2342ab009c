"""What a graph shows of code that the pass cannot reach."""

from __future__ import annotations

from torch import fx

from ..capture import calls
from ..compat.graph_breaks import ends_of
from ..patterns import find_mixed_heads
from ..report import Unseen

MIXED_HEADS = "a linear layer mixes the scores or weights of this attention's heads, which no kernel can do"
UNKNOWN = "so any attention in it is not seen; `attnrewrite.explain` tells whether there is one"


def find_unseen(graph: fx.GraphModule) -> list[Unseen]:
    """Takes the graph before it is rewritten."""
    mixing = (x for part in calls.graphs_of(graph) for x in find_mixed_heads(part))
    found, ends = [Unseen(calls.source_line(x), "mixed heads", MIXED_HEADS) for x in mixing], ends_of(graph)
    if ends.source and ends.calls_disabled_code:
        found.append(Unseen(ends.source, "disabled", f"it calls code under `torch.compiler.disable`, {UNKNOWN}", False))
    if ends.source and ends.meets_a_sparse_tensor:
        found.append(Unseen(ends.source, "sparse", f"code on sparse tensors runs outside any graph, {UNKNOWN}", False))
    return list(dict.fromkeys(found))
