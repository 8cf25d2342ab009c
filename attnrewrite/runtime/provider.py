"""What the planner needs of a kernel provider."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch

from ..compat.autograd import in_func_transform
from ..compat.symbols import hint, is_static
from ..compat.wrappers import needs_gradient_at_any_level
from ..spec import AttentionSpec, Operands
from ..spec.evaluate import padded_extents
from ..spec.linear import MAX_EXTENT
from .calls import Inputs, Results, Route, allocate_output
from .derivatives.request import Derived, Request
from .gpus import INSTINCT, RADEON, gpu_of
from .plans import LaunchPlan
from .speeds import Speed

TYPICAL_LENGTH = 4096  # on a GPU, it stands for a length that varies
TOO_MANY_SCORES = 2**30  # to keep in the memory of a GPU, even where that would be faster


@dataclass(frozen=True)
class Target:
    """Where a kernel will run."""

    device: str
    capability: tuple[int, int] | None = None  # of an NVIDIA GPU
    deterministic: bool = False
    checkpointed: bool = False  # inside an activation checkpoint
    assumed: bool = False  # it is not this machine's, so its torch is taken to bring Triton, flash and torch_npu
    tunes: bool = False  # whether candidates are timed on it
    fallbacks: tuple[str, ...] = ()  # the keys of the providers to try if a kernel fails there; without any, it raises
    lengths_vary: bool = False  # for direct calls, which have met many
    on_mesh: bool = False  # in a graph with DTensors
    any_address: bool = False  # whether traced code may later get inputs at odd addresses, which Inductor would copy
    output_may_change: bool = False  # before the backward pass; only for a provider that `writes_a_spare_output`
    shard: int | None = None  # the number of this rank's part of a sharded attention
    amd: str | None = None  # the architecture of an AMD GPU, such as "gfx942". PyTorch calls those "cuda" too
    transformed: bool = False  # it runs under `torch.func` or in forward mode
    differentiated: bool = False  # under a transform, it may be asked for more than its output and gradients
    samples: int = 1  # that `vmap` runs at once, in the call that is being compiled

    @staticmethod
    def of(device: torch.device, checkpointed: bool = False) -> Target:
        deterministic, exporting = torch.are_deterministic_algorithms_enabled(), torch.compiler.is_exporting()
        gpu = gpu_of(device)
        capability, amd = gpu and gpu.capability, gpu.architecture if gpu and gpu.is_amd else None
        return Target(device.type, capability, deterministic, checkpointed, any_address=exporting, amd=amd)

    @property
    def major(self) -> int | None:
        """Of an NVIDIA GPU's compute capability."""
        return self.capability[0] if self.capability else None

    @property
    def is_hopper(self) -> bool:
        return self.major == 9

    @property
    def is_instinct(self) -> bool:
        return (self.amd or "").startswith(INSTINCT)

    @property
    def is_radeon(self) -> bool:
        return (self.amd or "").startswith(RADEON)

    @property
    def is_before_ampere(self) -> bool:
        return self.capability is not None and self.capability[0] < 8


class Rank(IntEnum):
    """The planner takes the lowest."""

    MEASURED = -1  # timed on such sites, and faster than the vendor's kernel
    VENDOR = 0  # a library kernel on the case that it was tuned for
    TAILORED = 1  # made for this very spec
    GENERAL = 2  # fused, but blind to some of the spec's structure
    FALLBACK = 3  # saves memory more than time
    NO_GAIN = 4  # used only on request


@dataclass(frozen=True)
class Offer:
    rank: Rank
    reason: str
    skips: bool = False  # whether masked pairs save it work
    imprecise: bool = False  # at huge scores, so that no estimate of its speed may speak for it


@dataclass(frozen=True)
class Refusal:
    reason: str
    fault: bool = False  # it should have run here, but is broken


class State(NamedTuple):
    """What attentions over different keys can be merged by. In one number, a huge fill would swallow the sum."""

    out: torch.Tensor
    log_total: torch.Tensor  # of `exp(logit - peak)` in each row, with the gradient of the logsumexp. It is finite
    peak: torch.Tensor  # each row's largest logit, or -inf. It counts as a constant


_BY_KEY: dict[str, Provider] = {}


class Provider(ABC):
    name: str  # of the kernel, in options and reports; several providers may share one
    variant: str | None = None  # a narrower name, which options accept too
    only_by_name = False  # whether it takes that narrower name to choose it
    takes_jagged = False  # if not, it is never asked about a jagged spec
    takes_pages = False  # likewise
    takes_products = False  # likewise, for a score with further products
    draws_a_seed = False  # whether its dropout follows `draw_seed`, and not PyTorch's generator
    gives_logsumexp = False  # whether it has `PlannedPasses` that heed `Route.with_lse` and `with_peak`
    writes_a_spare_output = False  # whether it has `PlannedPasses` that heed `Route.spare`
    gives_remainders = False  # whether it has `PlannedPasses` that heed `Route.remainders`
    reads_half_sinks = False  # whether a sink that needs no gradient may have the dtype of the queries
    takes_any_lengths = False  # whether one offer holds for all batch sizes, lengths and strides
    takes_snapshots = False  # whether its `call` itself copies what the backward pass needs
    takes_transforms = False  # whether it runs any batch of any formulas that `vmap` may make, and has `refuses`

    def __init__(self) -> None:
        _BY_KEY[self.key] = self

    @property
    def key(self) -> str:
        """What the operators know it by."""
        return self.name

    def needs_its_name(self, target: Target) -> bool:
        """`only_by_name`, for a provider that is so on some targets alone."""
        return self.only_by_name

    def runs_on(self, device: str) -> bool:
        """If not, it is never asked."""
        return True

    @abstractmethod
    def assess(self, spec: AttentionSpec, operands: Operands, target: Target) -> Offer | Refusal:
        """Whether it can run the spec within the numerical contract. The operands may be fake tensors."""

    @abstractmethod
    def call(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> torch.Tensor:
        """The output, `[batch, heads, queries, value_dim]`, from traceable and differentiable operators.

        `heads_last` is a wish that the memory order be batch, queries, heads.
        """

    def speed(self, spec: AttentionSpec, operands: Operands) -> Speed | None:
        """On an H100, for a site that it has made an offer for. Without one, its rank alone counts."""
        return None

    def held_bytes(self, spec: AttentionSpec, operands: Operands) -> int:
        """What it builds in memory in place of the scores at the example's size, such as a mask as a bias."""
        return 0

    def confines_nan(self, spec: AttentionSpec) -> bool:
        """Whether it honours `spec.confines_nan`, in the output and in every gradient."""
        return False

    def reads_on_host(self, spec: AttentionSpec) -> bool:
        """Whether the host may read values from the device, such as offsets or a seed, after the first call."""
        return False

    def keeps_output(self, spec: AttentionSpec, operands: Operands) -> bool:
        """Whether its backward pass may read the output. If so, a caller who could edit that gets a copy."""
        return True

    def results(
        self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool, with_lse: bool
    ) -> list[torch.Tensor]:
        """The output and, from a provider that gives it, the logsumexp on request."""
        return [self.call(spec, operands, target, heads_last)]

    def state(self, spec: AttentionSpec, operands: Operands, target: Target, heads_last: bool) -> State:
        """Only if it `gives_logsumexp`, and for a softmax without a sink or jagged sequences."""
        raise NotImplementedError

    def refuses(self, request: Request) -> Refusal | None:
        """Only if it `takes_transforms`. The tensors may be fake, and those of the directions None."""
        return Refusal("it has only first derivatives in reverse mode") if request.directions else None

    def derive(self, request: Request, into: Derived) -> None:
        """Answers a request with directions that it does not refuse."""
        raise NotImplementedError


class PlannedPasses(Provider):
    """What our operators need of a provider that brings its own forward and backward pass."""

    statistics: int  # how many float32 numbers the forward pass leaves for each row
    row_multiple = 1  # their rows are padded to a multiple of this
    summaries_replace_the_mask = False  # whether a call that has any leaves its mask out of the spec

    @abstractmethod
    def plan_forward(self, route: Route) -> LaunchPlan:
        """A function of `Inputs` that gives `Results` as a list. It is asked for once, perhaps while tracing."""

    @abstractmethod
    def plan_backward(self, route: Route) -> LaunchPlan:
        """A function of `Inputs` and `Upstream` that gives `Gradients` as a list."""

    def new_statistics(self, q: torch.Tensor) -> torch.Tensor:
        rows = (q.size(2) + (self.row_multiple - 1)) // self.row_multiple * self.row_multiple
        return q.new_empty((*q.shape[:2], self.statistics, rows), dtype=torch.float32)

    def allocate(self, route: Route, inputs: Inputs) -> Results:
        q, new_output = inputs.q, partial(allocate_output, *inputs[:3], route.heads_last, bool(route.spec.pages))
        out, stats, wanted = new_output(), self.new_statistics(q), (route.with_lse, route.with_peak)
        lse, peak = (q.new_empty(q.shape[:3], dtype=torch.float32) if x else None for x in wanted)
        return Results(out, stats, lse, new_output() if route.has_second_output else None, peak)


def provider_of(key: str) -> Provider:
    if key not in _BY_KEY:
        raise ValueError(f"unknown kernel {key!r}; the valid ones are {', '.join(_BY_KEY)}")
    return _BY_KEY[key]


def too_long(spec: AttentionSpec, operands: Operands) -> Refusal | None:
    """For generated code, whose index arithmetic counts on that limit."""
    if max(abs(hint(n)) for n in (*padded_extents(spec, operands), *operands.sizes)) > MAX_EXTENT:
        return Refusal(f"it takes axes of up to {MAX_EXTENT:,}")
    return None


def typical_length(length: int | torch.SymInt) -> int:
    """One that varies counts as long, or a short first call would decide for all later ones."""
    return hint(length) if is_static(length) else max(hint(length), TYPICAL_LENGTH)


def trains(operands: Operands) -> bool:
    """Whether the queries, keys or values need a gradient."""
    return torch.is_grad_enabled() and any(x.requires_grad for x in operands[:3])


def has_backward(operands: Operands) -> bool:
    """Whether any operand needs a gradient."""
    if in_func_transform() and torch.is_grad_enabled():
        return any(x is not None and needs_gradient_at_any_level(x) for x in (*operands[:4], *operands.tensors))
    sink_learns = operands.sink is not None and operands.sink.requires_grad and torch.is_grad_enabled()
    return trains(operands) or sink_learns or bool(learned_slots(operands))


def learned_slots(operands: Operands) -> list[int]:
    """The captured tensors that need a gradient."""
    return [n for n, x in enumerate(operands.tensors) if x.requires_grad and torch.is_grad_enabled()]
