"""Has Dynamo trace a frame again: to mend a graph break in the midst of an attention, or to drop needless guards.

A break at a boolean index is mended by capturing shapes that depend on data, as `fullgraph=True` would, and one at a
message by emitting that after the graph. If that brings no further attention to be rewritten, Dynamo traces a third
time, as it did at first.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from weakref import WeakKeyDictionary

from torch import fx

from ..compat.graph_breaks import count_equalities, current_frame, ends_of, retrace
from ..patterns import ends_amid_attention
from ..report import Site

_to_beat: WeakKeyDictionary[object, int] = WeakKeyDictionary()  # rewritten sites, for each retraced frame
_unmatched: WeakKeyDictionary[object, list[Site]] = WeakKeyDictionary()  # of frames that the pass now skips


def rewrite_or_retrace(graph: fx.GraphModule, rewrite: Callable[[], list[Site]]) -> list[Site]:
    """Runs the pass. If that matches no site and yet fixes a dynamic number, the next trace goes without it."""
    frame = current_frame()
    if frame is None or ends_of(graph).is_ddp_bucket:
        return rewrite()
    if frame in _unmatched:
        return _unmatched[frame]
    equalities, sites = count_equalities(), rewrite()
    _mend_if_it_helps(frame, graph, sites)
    if count_equalities() > equalities and all(site.mask is None for site in sites):
        _unmatched[frame] = sites
        retrace()
    return sites


def _mend_if_it_helps(frame: object, graph: fx.GraphModule, sites: Sequence[Site]) -> None:
    rewritten = sum(site.rewritten for site in sites)
    if frame in _to_beat:
        if rewritten <= _to_beat[frame]:
            _to_beat[frame] = -1  # so that the third trace stands
            retrace()
    elif (mend := ends_of(graph).mend) and ends_amid_attention(graph.graph):
        _to_beat[frame] = rewritten
        retrace(mend)
