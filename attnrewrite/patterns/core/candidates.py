"""One cheap pass over a graph that finds the pairs of products that are worth a closer look."""

from __future__ import annotations

from dataclasses import dataclass, replace

import torch
from torch import fx

from ...capture import Program, calls
from ...capture.program import MATH_PATH
from .chains import Chain, find_chains

PRODUCTS = {"matmul", "bmm", "baddbmm", "baddbmm_", "mm", "einsum", "__matmul__"}
EXPONENTIALS = {"exp", "exp_", "exp2", "exp2_"}
SOFTMAXES = {"softmax", "_softmax", "_safe_softmax", "special_softmax", "log_softmax", *EXPONENTIALS}
ACTIVATIONS = {"sigmoid", "sigmoid_", "silu", "silu_", "relu", "relu_"}
LAYERS = {"linear", "addmm", "layer_norm", "rms_norm", "group_norm", "embedding", "conv1d", "_grouped_mm"}
LAYERS |= {calls.SDPA, "rsqrt"}
MAX_SOURCES = 4
MAX_STEPS = 8


@dataclass(frozen=True)
class Candidate:
    firsts: tuple[fx.Node, ...]  # products that may make the scores, earliest first; none for a call of SDPA
    second: fx.Node
    normaliser: fx.Node  # or, where there is none, the second product

    @property
    def looks_like_attention(self) -> bool:
        """Gated MLPs and routers are candidates too, and a failure to match those is no news."""
        return self.is_sdpa or (calls.name_of(self.normaliser) in SOFTMAXES and calls.name_of(self.second) in PRODUCTS)

    @property
    def is_sdpa(self) -> bool:
        return not self.firsts

    @property
    def takes_math_path(self) -> bool:
        """It is a call of SDPA that stores its scores."""
        return self.is_sdpa and bool(self.second.meta.get(MATH_PATH))

    @property
    def is_unmasked_sdpa(self) -> bool:
        """It has no `attn_mask`, but may be causal."""
        call = self.second
        return self.is_sdpa and not isinstance((*call.args, *[None] * 4)[3] or call.kwargs.get("attn_mask"), fx.Node)


@dataclass(frozen=True)
class _Trail:
    firsts: tuple[fx.Node, ...]
    normaliser: fx.Node | None = None
    normalised: tuple[fx.Node, ...] = ()  # those of the products that have led to one, unlike a product of values


def find_candidates(program: Program) -> list[Candidate]:
    for node in list(program.graph.nodes):
        if _hides_attention(node):
            program.expand(node)
    trails: dict[fx.Node, _Trail] = {}
    found = []
    for node in program.graph.nodes:
        name = calls.name_of(node)
        if name == calls.SDPA:
            found.append(Candidate((), node, node))
        if not node.op.startswith("call") or name in LAYERS:
            continue
        trail = _merge([trails[x] for x in calls.data_inputs(node) if x in trails])
        if name in PRODUCTS or _is_sum_of_products(node):
            if trail and trail.normaliser:
                if calls.name_of(trail.normaliser) in SOFTMAXES or not _has_parameter(program, node):
                    found.append(Candidate(trail.normalised, node, trail.normaliser))
                if calls.name_of(trail.normaliser) in SOFTMAXES:  # queries and keys may come from an activation
                    continue
            trail = _Trail((node,))
        elif _is_sum_of_products(node, keeps_dim=True) and not (trail and trail.normaliser):  # or a softmax's divisor
            trail = _merge([_Trail((node,)), *filter(None, [trail])])
        elif trail and name in SOFTMAXES | ACTIVATIONS:
            trail = _Trail(trail.firsts, node if name in SOFTMAXES else trail.normaliser or node, trail.firsts)
        if trail:
            trails[node] = trail
            if node.args and (name.endswith("_") or name in ("setitem", "iadd")) and name not in ("and_", "or_"):
                trails.update(dict.fromkeys(program.storage(node.all_input_nodes[0]).nodes, trail))
            if isinstance(out := node.kwargs.get("out"), fx.Node):
                trails.update(dict.fromkeys(program.storage(out).nodes, trail))
    return _with_chains(found, chains_of(program))


def chains_of(program: Program) -> list[Chain]:
    return find_chains(program.graph, PRODUCTS, LAYERS | SOFTMAXES | ACTIVATIONS | {"gelu"})


def _with_chains(found: list[Candidate], chains: list[Chain]) -> list[Candidate]:
    """No product may end one candidate and begin another. A softmax then comes first, and next a chain."""
    found = [_with_chained_products(x, chains) for x in found]
    softmaxes = [x for x in found if "softmax" in calls.name_of(x.normaliser)] if chains else []
    seconds, taken = {x.second for x in found}, {node for x in softmaxes for node in (*x.firsts, x.second)}
    chains = [x for x in chains if x.second not in seconds and x.first not in taken and x.second not in taken]
    begins, ends = {x.first for x in chains}, {x.second for x in chains}
    kept = [x for x in found if x.second not in begins and ends.isdisjoint(x.firsts)]
    return sorted(kept + [Candidate((x.first,), x.second, x.second) for x in chains], key=lambda x: x.second)


def _with_chained_products(candidate: Candidate, chains: list[Chain]) -> Candidate:
    """In `q @ k.mT @ relu(x @ w)`, the activation does not stand between the two products."""
    chained = (x.first for x in chains if x.second is candidate.second)
    return replace(candidate, firsts=tuple(sorted({*candidate.firsts, *chained})))


def ends_amid_attention(graph: fx.Graph) -> bool:
    """Whether a result of the graph may be scores or weights that still await their values."""
    nodes = set(graph.output_node().all_input_nodes)
    for _ in range(MAX_STEPS):
        if any(calls.name_of(x) in PRODUCTS and getattr(calls.example(x), "ndim", 0) >= 3 for x in nodes):
            return True
        nodes = {y for x in nodes if calls.name_of(x) not in LAYERS for y in calls.data_inputs(x)}
    return False


def _merge(trails: list[_Trail]) -> _Trail | None:
    if not trails:
        return None
    normalisers = [x.normaliser for x in trails if x.normaliser]
    firsts = sorted({first for x in trails for first in x.firsts})[-MAX_SOURCES:]
    latest = max(normalisers, key=lambda x: (calls.name_of(x) in SOFTMAXES, x), default=None)
    normalised = sorted({first for x in trails for first in x.normalised})[-MAX_SOURCES:]
    return _Trail(tuple(firsts), latest, tuple(normalised))


def _hides_attention(node: fx.Node) -> bool:
    """`nn.MultiheadAttention` is one node. It attends by hand when asked for the weights, and else calls SDPA."""
    masked = any(node.kwargs.get(name) is not None for name in ("attn_mask", "key_padding_mask"))
    return node.target is torch.nn.functional.multi_head_attention_forward and (masked or stores_scores(node))


def stores_scores(call: fx.Node) -> bool:
    """For a call of one of PyTorch's attention functions."""
    is_a_layer = call.target is torch.nn.functional.multi_head_attention_forward
    return bool(call.meta.get(MATH_PATH)) or (is_a_layer and call.kwargs.get("need_weights", True) is True)


def _is_sum_of_products(node: fx.Node, keeps_dim: bool = False) -> bool:
    if calls.name_of(node) != "sum" or not node.all_input_nodes:
        return False
    terms = node.all_input_nodes[0]
    ranks = [getattr(calls.example(x), "ndim", 0) for x in (node, terms)]
    fits = 2 <= ranks[0] == ranks[1] if keeps_dim else 2 <= ranks[0] < ranks[1]
    return calls.name_of(terms) == "mul" and len(terms.all_input_nodes) == 2 and fits


def _has_parameter(program: Program, node: fx.Node) -> bool:
    aliases = (alias for x in node.all_input_nodes for alias in program.storage(x).nodes)
    return any(isinstance(calls.example(x), torch.nn.Parameter) for x in aliases)
