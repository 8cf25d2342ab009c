"""Shows which kernels run, and keeps old results in freed memory from hiding their faults."""

import contextlib
import math
from unittest import mock

import torch

from attnrewrite.kernels import Target
from attnrewrite.kernels.triton import scheme
from attnrewrite.kernels.triton.sm90 import liveness, one_pass
from attnrewrite.kernels.triton.sm90 import scheme as sm90
from tests.helpers import noting_passes

PORTABLE_FOR = dict.fromkeys(("hopper", "one_pass", "relay", "teams"), "plain") | {"wide": "slabs"}
PORTABLE_FOR |= {"hopper in eight bits": "eight bits"}


@contextlib.contextmanager
def expecting(schemes):
    """On another GPU, the portable scheme stands for Hopper's. It gives the list of the passes."""
    with noting_passes() as passes:
        yield passes
    ran = {x.choice.scheme.name for x in passes}
    if not Target.of(torch.device("cuda", 0)).is_hopper:
        schemes = {PORTABLE_FOR.get(x, x) for x in schemes}
    assert schemes <= ran, f"the program was meant for {schemes}, but ran on {ran}"


@contextlib.contextmanager
def one_pass_wherever_possible(wanted=True):
    """Whether or not it is faster."""
    with contextlib.ExitStack() as stack:
        if wanted:
            stack.enter_context(mock.patch.object(scheme, "MIN_SCORES_FOR_TMA", 0))
            stack.enter_context(mock.patch.object(liveness, "MAX_SHARED_WORK", math.inf))
            stack.enter_context(mock.patch.object(one_pass, "MIN_ITEMS_FOR_A_PROGRAM", 0))
            stack.enter_context(mock.patch.dict(one_pass.MIN_KEYS_FOR_A_QUERY, {64: 0, 128: 0}))
        yield


def as_meant_for(family):
    """Gives a family of programs its scheme, even where another is faster."""
    if family.startswith("plain"):
        return mock.patch.object(sm90, "has_gluon", lambda: False)
    if family.startswith("relay"):
        return mock.patch.object(liveness, "MAX_SHARED_WORK", 0)
    if family.startswith("long_sequences"):
        return mock.patch.multiple(sm90, _has_long_sequences=lambda problem: True, sharing_pays=lambda problem: True)
    return one_pass_wherever_possible(family.startswith(("one_pass", "strips")))


def poison_free_memory():
    """Sets every bit of the allocator's free blocks, which gives NaN in each float type and -1 in each integer type."""
    blocks = [x for segment in torch.cuda.memory_snapshot() for x in segment["blocks"]]
    sizes = sorted((x["size"] for x in blocks if x["state"] == "inactive"), reverse=True)
    for block in [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]:
        block.fill_(255)
