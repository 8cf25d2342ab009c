"""Describes the two operators for a launch plan: which passes run, and on which tensors."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from ...runtime.calls import Gradients, Inputs, Results, Upstream, allocate_output
from ...runtime.plans import Buffer, examples_of
from .arguments import Sinks
from .choosing import Chooser
from .codegen.build import Source, build
from .copies import copy_padded, filled, readable
from .layout import Statistic
from .problem import Problem, is_one_tile
from .shapes import Pass
from .skipping.listings import TileMap
from .skipping.runs import runs_as_sequences, takes_runs
from .skipping.tile_map import check_tile_map, fixed_tile_map, own_tile_map
from .skipping.tiling import tiling_of


class Passes:
    """Of one call. With `only_if` they run only where that flag on the device is set."""

    def __init__(self, chooser: Chooser, inputs: Inputs) -> None:
        self.chooser, self.draft, self.spec = chooser, chooser.draft, chooser.route.spec
        if takes_runs(self.spec, inputs.operands):
            self.spec, inputs = runs_as_sequences(self.draft, self.spec, inputs)
        self.inputs = inputs
        self.tiling = tiling_of(self.spec)
        self.only_if: Buffer | None = None
        self.qkv = {"Q": readable(inputs.q), "K": readable(inputs.k), "V": readable(inputs.v)}
        sink = inputs.sink and Sinks(inputs.sink, *inputs.sink.strides)
        self.vectors = {"Sink": sink, "Seed": inputs.seed, "KeyNorm": None}
        listings = inputs.summaries
        if self.tiling.needs_key_norm:
            *listings, key_norm = inputs.summaries
            self.vectors["KeyNorm"] = key_norm.contiguous()
        self.example_listings = lambda: examples_of(listings)
        if listings:
            check_tile_map(self.spec, self.draft.device, bool(TileMap.from_list(listings).double_cells))
        elif self.tiling.mapped and not self.spec.jagged:
            may_train = self.tiling.has_fixed_map  # any other map that both passes need is made in the graph
            double_cells = chooser.architecture.wants_double_cells(self.spec, inputs.operands, may_train)
            request = self.draft, self.spec, inputs.operands, double_cells
            if self.tiling.has_fixed_map and not self.draft.is_traced:
                listings = fixed_tile_map(*request)
            else:
                listings, self.example_listings = own_tile_map(*request)
        self.tile_map = TileMap.from_list(listings) if listings else None

    def _problem(
        self, which: Pass, matrices: Mapping[str, Buffer], vectors: Mapping[str, Any], sums: Mapping[int, Buffer]
    ) -> Problem:
        return Problem(
            which=which,
            draft=self.draft,
            spec=self.spec,
            operands=self.inputs.operands,
            matrices=self.qkv | dict(matrices),
            vectors=self.vectors | dict(vectors),
            tile_map=self.tile_map,
            example_tile_map=lambda: TileMap.from_list(self.example_listings()),
            sums=sums,
            verdicts=self.chooser.verdicts,
            only_if=self.only_if,
            exact_peak=self.chooser.route.with_peak,
            remainders=self.chooser.route.remainders,
            wide_atomics=self.chooser.architecture.wide_atomics,
        )

    def forward(self, results: Results) -> None:
        matrices = {"Out": results.out} | ({"Spare": results.spare} if results.spare else {})
        self.chooser.add(self._problem("forward", matrices, {"Stats": results.stats}, {}))

    def forward_in_eight_bits(self, results: Results, doubts: Buffer) -> None:
        """Then in half precision, for the blocks with a row in doubt."""
        problem = self._problem("forward", {"Out": results.out}, {"Stats": results.stats, "Doubts": doubts}, {})
        self.chooser.add(replace(problem, eight_bits=True, exact_peak=True))
        self.only_if = doubts
        self.forward(results)

    def backward(self, upstream: Upstream, into: Gradients) -> None:
        """One tile needs no output. Otherwise, a softmax that lacks its output or statistics computes them again."""
        draft, inputs = self.draft, self.inputs
        grad, stats = readable(upstream.grad), upstream.stats.contiguous()
        sums: Any = into.tensors
        vectors = {"Stats": stats, "DSink": into.sink, "DLse": None, "Revisited": None}
        if upstream.lse_grad:
            vectors["DLse"] = stats.new_empty((*stats.shape[:2], stats.size(3)))
            draft.run(copy_padded, vectors["DLse"], upstream.lse_grad)
        grads: dict[str, Any] = {"DQ": into.q, "DK": into.k, "DV": into.v}
        grads |= {"DVRemainder": into.v_remainder} if into.v_remainder else {}
        if self.chooser.can_add(whole := self._problem("backward", {"DOut": grad, **grads}, vectors, sums)):
            return self.chooser.add(whole)
        out = readable(upstream.out) if upstream.out else grad
        if self.spec.softmax and not upstream.out:
            out = self._new_readable_output()
            self.forward(Results(out, stats := stats.new_empty(stats.shape), None, None))
        vectors |= {"Stats": stats, "Delta": draft.new_scratch((*stats.shape[:2], stats.size(3)), stats.dtype)}
        if self.tiling.revisits and is_one_tile(self.spec, inputs.operands):  # its forward pass skips nothing
            vectors["Revisited"] = filled(stats.new_empty(stats.shape[:2]), 1)
        elif self.tiling.revisits:
            vectors["Revisited"] = self._revisited_heads(stats)
        given = {"Out": out, "DOut": grad}
        if self.chooser.can_add(together := self._problem("all_grads", given | grads, vectors, sums)):
            return self.chooser.add(together)
        self.chooser.add(self._problem("query_grad", given | {"DQ": grads.pop("DQ")}, vectors, sums))
        self.chooser.add(self._problem("key_grad", {"DOut": grad, **grads}, vectors, {}))

    def _new_readable_output(self) -> Buffer:
        """Kernels read the padding of a row but never write it, so that starts at zero."""
        if self.qkv["V"].size(3) == self.inputs.v.size(3):
            return allocate_output(*self.inputs[:3], False)
        return filled(self.inputs.q.new_empty((*self.inputs.q.shape[:3], self.qkv["V"].size(3))), 0)

    def _revisited_heads(self, stats: Buffer) -> Buffer:
        """Marks those in which a row needed the skipped tiles."""
        found = self.draft.new_scratch(stats.shape[:2], stats.dtype)
        kernels = build(Source(), "skipping.skeleton.revisits")
        arguments = {"Stats": stats, "Revisited": found, "queries": self.inputs.q.size(2), "pitch": stats.size(3)}
        arguments |= {"ROW": Statistic.MARK.value, "ROWS": len(Statistic)}
        self.draft.launch(kernels, "revisits_kernel", stats.size(0) * stats.size(1), arguments)
        return found

    def only_if_not_finite(self, results: list[Any]) -> None:
        """Makes the following passes a second go, for when a NaN may have spread through the zero weights of a tile."""
        self.only_if = self.draft.new_empty((), torch.bool)
        self.draft.run(_note_not_finite, self.only_if, results)


def empty_gradients(inputs: Inputs, learned: list[Any], remainder: bool) -> Gradients:
    """The same as `Gradients.empty` gives."""
    dq, dk, dv = (x.empty_like() for x in (inputs.q, inputs.k, inputs.v))
    sums = {n: dq.draft.apply(zero_sums, inputs.tensors[n]) for n in map(int, learned)}
    dsink = inputs.sink and inputs.sink.new_empty(inputs.sink.shape)
    return Gradients(dq, dk, dv, dsink, sums, inputs.v.empty_like() if remainder else None)


def zero_sums(x: Tensor) -> Tensor:
    return torch.zeros_like(x, dtype=torch.float32)


def write_logsumexp(stats: Tensor, lse: Tensor) -> None:
    torch.mul(stats[:, :, Statistic.LOG2_TOTAL, : lse.size(2)], math.log(2), out=lse)
    lse.nan_to_num_(nan=math.nan, posinf=-math.inf, neginf=-math.inf)  # rows without keys


def write_state(unit: float, stats: Tensor, log_total: Tensor, peak: Tensor) -> None:
    torch.mul(stats[:, :, Statistic.LOG2_SUM, : peak.size(2)], math.log(2), out=log_total)
    torch.mul(stats[:, :, Statistic.MAX, : peak.size(2)], unit, out=peak)
    peak.nan_to_num_(nan=math.nan, posinf=-math.inf, neginf=-math.inf)  # rows without keys


def _note_not_finite(flag: Tensor, results: list[Tensor]) -> None:
    """Sets the flag if the results' sum is not finite. A sum that merely overflows costs a needless second go."""
    total = torch.stack([x.sum(dtype=torch.float32) for x in results]).sum()
    torch.ne(total - total, 0, out=flag)
