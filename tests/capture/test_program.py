"""The graph as ATen."""

import copy

import torch
from torch import fx

from attnrewrite.capture import Mode, Program, calls


def test_a_copy_of_an_expanded_graph_still_needs_its_gradients():
    """The pass goes back to such a copy when it takes an identity back."""
    needed = []

    def backend(module, _):
        program = Program(module.graph, mode := Mode.current(module), {})
        for node in list(module.graph.nodes):
            program.expand(node)
        again = Program(twin := copy.deepcopy(module.graph), mode, {})
        needed.extend(again.needs_grad(x) for x in twin.nodes if calls.is_aten(x))
        return fx.GraphModule(module, twin)

    torch.compile(lambda x: x.exp().detach(), backend=backend)(torch.ones(2, requires_grad=True))
    assert needed == [True, False]
