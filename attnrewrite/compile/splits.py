"""Warns of attention that graph breaks cut into parts."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ..capture import calls
from ..compat.frames import calling_modules
from ..compat.graph_breaks import ends_of
from ..patterns import find_splits, may_be_scores, returned_scores
from ..report import note

MOVE_THE_BREAK = "move what causes it out from between the two products; fullgraph=True names the cause"
MOVE_OUT_OF_THE_LOOP = "move any such break out of the loop; fullgraph=True names the cause"
SOFTMAXES = {"softmax", "exp", "exp2"}
_scores = WeakIdKeyDictionary()  # the tensors that graphs have returned at a break, and that may await a softmax


def left_a_graph_as_scores(x: Any) -> bool:
    return isinstance(x, Tensor) and x in _scores


def marking_scores(graph: fx.GraphModule) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Takes the graph before it is rewritten. Returns a decorator for the compiled graph."""
    ends = ends_of(graph)
    is_a_part = ends.ends_in_a_break or ends.follows_a_break or calling_modules()  # as a helper of eager code is
    places = returned_scores(graph.graph) if is_a_part else []

    def decorate(compiled: Callable[..., Any]) -> Callable[..., Any]:
        def run(*args: Any) -> Any:
            outputs = compiled(*args)
            for place in places:
                _scores[outputs[place]] = True
            return outputs

        return run if places else compiled

    return decorate


def skipped_function(code: CodeType) -> str:
    """The warning for an attention in a function that Dynamo runs eagerly."""
    where = f"`{code.co_name}` at {code.co_filename}:{code.co_firstlineno}"
    why = "Dynamo skips that function, as it does after a graph break in a loop"
    return f"the attention in {where} runs outside any graph: {why}; {MOVE_OUT_OF_THE_LOOP}"


def warn_of_a_break_in_a_loop(code: CodeType, tensors: list[fx.Node]) -> None:
    if SOFTMAXES.intersection(code.co_names) and any(map(may_be_scores, tensors)):
        note(skipped_function(code))


def split_attentions(graph: fx.GraphModule, inputs: Sequence[Any]) -> list[str]:
    """A warning for each attention of which this graph holds only a part."""
    ends, warnings = ends_of(graph), []
    named = zip(graph.graph.find_nodes(op="placeholder"), inputs, strict=False)
    scores = {node for node, x in named if left_a_graph_as_scores(x)}
    follows = ends.follows_a_break or ends.is_ddp_bucket
    for node, at_the_end in find_splits(graph.graph, ends.ends_in_a_break, follows, scores):
        where, advice = f"at {ends.cause}" if at_the_end and ends.cause else "ahead of it", MOVE_THE_BREAK
        if ends.is_ddp_bucket:
            where, advice = "where DDP starts a bucket", "torch._dynamo.config.optimize_ddp = False avoids that"
        warnings.append(f"the attention at {calls.source_line(node)} is split by a graph break {where}; {advice}")
    return list(dict.fromkeys(warnings))
