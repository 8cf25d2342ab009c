"""All that depends on DTensor. Patterns see one as an ordinary tensor of its whole shape.

Nothing here imports `torch.distributed.tensor` before the user has.
"""

from __future__ import annotations

import contextlib
import inspect
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from ..compat.dispatch import TorchDispatchMode, in_this_thread
from ..compat.fakes import faking, is_plain
from ..compat.symbols import is_static
from ..compat.tensors import held, is_dtensor, strided_shard
from ..compat.trees import tree_leaves, tree_map
from .calls import WHOLE, example, graphs_of, name_of, run
from .templates import Template, stand_in

# A placement on one dimension of the mesh, as a literal that a graph can hold. A shard is `(dim, runs)`: the dimension
# is that many equal runs, and each run is divided among the ranks. `SUMMED` says that the ranks hold terms of a sum: of
# the value, or in a `Take` of the gradient, as each rank uses the whole tensor for its own part.
Place = tuple[int, int] | str
REPLICATED, SUMMED, UNKNOWN = "replicated", "summed", "unknown"
Slice = tuple[int, int, int, int]  # dimension, runs, ranks, rank
COLLECTIVE = re.compile(r"(_?c10d\w*|_dtensor)\.\w*(all_?to_?all|broadcast|gather|reduce|scatter)\w*")


class Take(NamedTuple):
    """The arguments of `local_part`."""

    places: tuple[Place, ...]
    slices: tuple[Slice, ...]


def of(node: fx.Node) -> Any:
    """The node's example value, if that is a DTensor."""
    value = node.meta.get("example_value")
    return value if is_dtensor(value) else None


def occur_in(module: fx.GraphModule) -> bool:
    return any(of(node) is not None for graph in graphs_of(module) for node in graph.nodes)


def may_communicate(module: fx.GraphModule) -> bool:
    names = (f"{getattr(x.target, '__module__', '')} {x.target}" for graph in graphs_of(module) for x in graph.nodes)
    return occur_in(module) or any("c10d" in name or "torch.distributed" in name for name in names)


class _Noting(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.collectives: list[str] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if any(held(x) is not x for x in tree_leaves((args, kwargs))):
            return NotImplemented  # the wrapper then calls operators on its local tensor, which come here again
        if COLLECTIVE.match(str(op)):
            self.collectives.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def noting_collectives() -> Iterator[list[str]]:
    """Gives a list that gets the name of each collective, also of those that DTensor adds by itself."""
    with in_this_thread(mode := _Noting()):
        yield mode.collectives


def own_example(node: fx.Node) -> Any:
    """The example value as Dynamo gave it, which unlike that of `example` may be a DTensor."""
    return node.meta["example_value"] if WHOLE in node.meta else example(node)


def show_whole(node: fx.Node) -> None:
    """Makes `example` give plain tensors of the global shape for a node that holds DTensors or pending results."""

    def whole(x: Any) -> Any:
        if held(x) is x or not is_plain(held(x)):
            return x
        with faking(held(x)):
            plain = stand_in(x)
            return torch.nn.Parameter(plain, x.requires_grad) if isinstance(x, torch.nn.Parameter) else plain

    own = node.meta.get("example_value")
    if any(held(x) is not x for x in (tree_leaves(own) if isinstance(own, tuple | list) else [own])):
        node.meta[WHOLE] = tree_map(whole, own)


def mark(node: fx.Node, own: Any) -> fx.Node:
    """Records that a new node gives the DTensors `own`. Patterns still see its plain example value."""
    if any(map(is_dtensor, tree_leaves(own))):
        node.meta[WHOLE], node.meta["example_value"] = example(node), own
    return node


def values_in(template: Template, node: fx.Node) -> dict[fx.Node, Any]:
    """Runs the node's trace on its DTensors. Raises unless that works, and places the results alike."""

    def outline(values: Any) -> list[Any]:
        return [x.placements if is_dtensor(x) else None for x in tree_leaves(values)]

    values = dict(zip(template.inputs, map(own_example, node.all_input_nodes), strict=True))
    for step in template.steps:
        values[step] = run(step, values)
    if outline(fx.map_arg(template.result, values.__getitem__)) != outline(own_example(node)):
        raise ValueError("its trace places the results otherwise")
    return values


def is_replication(node: fx.Node) -> bool:
    """Whether the node only declares that every rank holds the same tensor."""
    if (value := of(node)) is None or not name_of(node).endswith("from_local") or not node.args:
        return False
    target: Any = node.target
    if not inspect.isfunction(target) or not target.__module__.startswith("torch."):
        return False
    options = inspect.getclosurevars(target).nonlocals.get("kwargs_as_value", node.kwargs)  # there in torch 2.11
    same_device = example(node.args[0]).device == value.device
    return same_device and not options.get("run_check") and set(places_of(value)) == {REPLICATED}


def coordinates(value: Any) -> list[tuple[int, int]] | None:
    """For each dimension of the mesh, how many ranks it has, and which this is; None if a graph may not know."""
    mine = None if torch.distributed.config.compile_on_one_rank else value.device_mesh.get_coordinate()
    return mine and list(zip(value.device_mesh.shape, mine, strict=True))


def places_of(value: Any) -> tuple[Place, ...]:
    from torch.distributed.tensor import Partial

    def place(x: Any) -> Place:
        if type(x).__name__ in ("Shard", "_StridedShard") and is_static(runs := getattr(x, "split_factor", 1)):
            return x.dim % value.ndim, int(runs)
        return REPLICATED if x.is_replicate() else SUMMED if type(x) is Partial and x.reduce_op == "sum" else UNKNOWN

    return tuple(map(place, value.placements))


def _placements(places: Sequence[Place]) -> list[Any]:
    from torch.distributed.tensor.placement_types import Partial, Replicate, Shard

    def placement(x: Place) -> Any:
        if isinstance(x, str):
            return Partial() if x == SUMMED else Replicate()
        return Shard(x[0]) if x[1] == 1 else strided_shard(*x)

    return list(map(placement, places))


def _moved(x: Any, places: Sequence[Place]) -> Any:
    return x if places_of(x) == tuple(places) else x.redistribute(placements=_placements(places))


def chunk(length: Any, ranks: int, rank: int) -> tuple[Any, Any]:
    """The start and length of a rank's shard. The last rank gets the rest: 10 on 3 ranks is 4, 4 and 2."""
    step = (length + ranks - 1) // ranks
    return rank * step, step if rank < ranks - 1 else length - rank * step


def gathered(x: Any) -> Any:
    return x.full_tensor() if is_dtensor(x) else x


# What follows runs in the rewritten graph.


def local_part(x: Any, places: Sequence[Place], slices: Sequence[Slice]) -> Tensor:
    """What this rank reads of an input. Where `places` says `SUMMED`, it is replicated, and its gradient a sum."""
    if is_dtensor(x):
        x = _moved(x, [REPLICATED if place == SUMMED else place for place in places])
        x = x.to_local(grad_placements=_placements(places))
    for dim, runs, ranks, rank in slices:
        if runs == 1:
            x = x.narrow(dim, *chunk(x.size(dim), ranks, rank))
        else:
            x = x.unflatten(dim, (runs, ranks, -1)).select(dim + 1, rank).flatten(dim, dim + 1)
    return x


def assembled(
    part: Tensor, like: Any, shape: Sequence[int], order: Sequence[int], have: Sequence[Place], want: Sequence[Place]
) -> Tensor:
    """Joins the ranks' parts, placed as `have`, into a DTensor placed as `want`, with memory layout `order`."""

    def wrapped(x: Tensor, places: Sequence[Place]) -> Any:
        strides = tuple(math.prod(shape[n + 1 :]) for n in range(len(shape)))
        return like.from_local(x, like.device_mesh, _placements(places), shape=torch.Size(shape), stride=strides)

    shape = [shape[dim] for dim in order]
    have, want = ([x if isinstance(x, str) else (order.index(x[0]), x[1]) for x in places] for places in (have, want))
    whole = wrapped(part.permute(tuple(order)), have)
    if SUMMED in want:  # the first rank's term is all of it
        first = all(rank == 0 for rank, x in zip(like.device_mesh.get_coordinate(), want, strict=True) if x == SUMMED)
        term = local_part(whole, want, ()).contiguous()
        whole = wrapped(term.masked_fill(term.new_full((), not first, dtype=torch.bool), 0), want)
    return _moved(whole, want).permute([order.index(dim) for dim in range(len(order))])


def empty_factory(value: Any) -> Any:
    """A function from sizes to an empty DTensor that is placed as this one."""
    mesh, dtype = value.device_mesh, value.dtype
    placements = _placements([x if isinstance(x, tuple) else REPLICATED for x in places_of(value)])

    def empty(sizes: Sequence[int]) -> Any:
        return torch.distributed.tensor.empty(sizes, dtype=dtype, device_mesh=mesh, placements=placements)

    return empty
