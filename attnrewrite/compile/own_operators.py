"""What Inductor does with our operators. Its graph shows both passes, and the calls of `functional` too."""

from __future__ import annotations

from functools import cache
from typing import Any

import torch
from torch import fx

from ..capture.calls import example
from ..compat.inductor import call_in_place_of, drop_from_list, generate_as_copy
from ..compat.symbols import hint
from ..compat.trees import tree_leaves, tree_map
from ..kernels.triton.ahead import build_ahead
from ..kernels.triton.skipping.tile_map import TILE_MAP
from ..runtime import library
from ..runtime.calls import Inputs
from ..runtime.operators import BACKWARD, CAPTURABLE
from ..runtime.snapshots import SNAPSHOT
from ..spec.isolation import isolated

SUMMARIES = 1 + Inputs._fields.index("summaries")  # the route comes first


@cache
def register_cheaper_calls() -> None:
    """Changes how Inductor calls our operators, for the whole process.

    In training, PyTorch's dispatcher takes about as long to reach a launch plan as the plan takes to run.
    """
    import_line = f"from {library.__name__} import FOR_INDUCTOR as attnrewrite_operators"
    for name in vars(library.FOR_INDUCTOR):
        call_in_place_of(getattr(torch.ops.attnrewrite, name).default, import_line, f"attnrewrite_operators.{name}")
    generate_as_copy(SNAPSHOT, lambda copy: is_on_a_gpu(copy) and not is_broadcast(copy))


def is_on_a_gpu(x: torch.Tensor) -> bool:
    """On the CPU, a generated copy would only wait for the compiler."""
    return x.is_cuda


def is_broadcast(x: torch.Tensor) -> bool:
    return any(hint(stride) == 0 for stride in x.stride())


def fold_tile_maps(graph: fx.Graph) -> None:
    """An attention that gets no tile map makes its own. If nothing else needs that map, a call is saved."""
    for tile_map in graph.find_nodes(op="call_function", target=TILE_MAP):
        listings = list(tile_map.users)
        readers = {reader for listing in listings for reader in listing.users}
        if len(readers) == 1 and (attention := readers.pop()).target is CAPTURABLE:
            drop_from_list(attention, SUMMARIES, listings)
            for node in (*listings, tile_map):
                graph.erase_node(node)


def build_kernels(graph: fx.Graph) -> None:
    by_operator = [graph.find_nodes(op="call_function", target=x) for x in (CAPTURABLE, BACKWARD, TILE_MAP)]
    forward, backward, tile_maps = ({str(x): x for x in map(_with_meta_tensors, nodes) if x} for nodes in by_operator)
    if forward:
        device = example(by_operator[0][0].args[1]).device
        build_ahead([*forward.values(), *backward.values()], list(tile_maps.values()), device)


def _with_meta_tensors(node: fx.Node) -> list[Any] | None:
    """The node's arguments in the call being compiled. None if a size depends on data."""

    def layout(x: Any) -> list[Any]:
        return [*x.shape, *x.stride()] if isinstance(x, torch.Tensor) else [x] * isinstance(x, torch.SymInt)

    def on_meta(x: Any) -> Any:
        if not isinstance(x, torch.Tensor):
            return hint(x)
        return torch.empty_strided(list(map(hint, x.shape)), list(map(hint, x.stride())), dtype=x.dtype, device="meta")

    values = [list(map(example, x)) if isinstance(x, list) else example(x) for x in node.args]
    if any(hint(n) is None for x in tree_leaves(values) for n in layout(x)):
        return None
    return isolated(tree_map)(on_meta, values)  # Inductor's fake mode would make them fake
