"""Graph breaks in the midst of an attention.

One at a boolean index is mended: Dynamo traces the frame again, capturing shapes that depend on data as
`fullgraph=True` would. If that brings no further attention to be rewritten, it traces a third time, as it did at first.
"""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from torch import fx

from ..capture import calls
from ..compat.graph_breaks import current_frame, ends_of, retrace
from ..patterns import ends_amid_attention, find_splits
from ..report import Site

_to_beat: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # rewritten sites, for each retraced frame


def retrace_if_it_helps(graph: fx.GraphModule, sites: Sequence[Site]) -> None:
    frame, rewritten = current_frame(), sum(site.rewritten for site in sites)
    if frame is None:
        return
    if frame in _to_beat:
        if rewritten <= _to_beat[frame]:
            _to_beat[frame] = -1  # so that the third trace stands
            retrace(capture_shapes=False)
    elif ends_of(graph).ends_at_boolean_index and ends_amid_attention(graph.graph):
        _to_beat[frame] = rewritten
        retrace(capture_shapes=True)


def split_attentions(graph: fx.GraphModule) -> list[str]:
    """A warning for each attention of which this graph holds only a part."""
    ends, warnings = ends_of(graph), []
    for node, at_the_end in find_splits(graph.graph, ends.ends_in_a_break, ends.follows_a_break or ends.is_ddp_bucket):
        where = f"at {ends.cause}" if at_the_end and ends.cause else "ahead of it"
        advice = "move what causes it out from between the two products; fullgraph=True names the cause"
        if ends.is_ddp_bucket:
            where, advice = "where DDP starts a bucket", "torch._dynamo.config.optimize_ddp = False avoids that"
        warnings.append(f"the attention at {calls.source_line(node)} is split by a graph break {where}; {advice}")
    return list(dict.fromkeys(warnings))
