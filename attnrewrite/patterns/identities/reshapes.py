"""`out.unsqueeze_(2)` is `out = out.unsqueeze(2)`, if `out` is the result of a product and has no other name."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial

import torch
from torch import fx

from ...capture import Program, calls, dtensors
from .restatement import Restatement
from .weighing import PLAIN_PRODUCTS

IN_PLACE = {"unsqueeze_", "squeeze_", "transpose_"}


def reshapes_out_of_place(program: Program) -> Iterator[Restatement]:
    for node in list(program.graph.nodes):
        if node.op == "call_method" and node.target in IN_PLACE and len(node.all_input_nodes) == 1:
            product = node.all_input_nodes[0]
            alone = program.storage(product).reshapers == [node] and not any(x < node for x in product.users)
            known = all(not program.storage(x).reshapers and dtensors.of(x) is None for x in product.all_input_nodes)
            if calls.name_of(product) in PLAIN_PRODUCTS and alone and known:
                yield Restatement(product, partial(_out_of_place, program, product, node))


def _out_of_place(program: Program, product: fx.Node, reshape: fx.Node) -> None:
    """Dynamo has reshaped the product's example value too, so that is computed again."""
    with program.tracing(product), torch.set_grad_enabled(program.modes[product].grad):
        product.meta["example_value"] = calls.run(product, {x: program.value(x) for x in product.all_input_nodes})
    product.replace_all_uses_with(reshape, lambda user: user is not reshape)
    reshape.target = calls.name_of(reshape).removesuffix("_")
    program.storage(product).reshapers.clear()
    program.storage(product).suspects = None
