"""Shows which kernels run, and keeps old results in freed memory from hiding their faults."""

import contextlib

import torch

from attnrewrite.kernels import Target
from tests.helpers import noting_passes


@contextlib.contextmanager
def expecting(schemes):
    """On another GPU, the portable scheme stands for Hopper's."""
    with noting_passes() as passes:
        yield
    ran = {x.choice.scheme.name for x in passes}
    if not Target.of(torch.device("cuda", 0)).is_hopper:
        schemes = {"plain" if x == "hopper" else x for x in schemes}
    assert schemes <= ran, f"the program was meant for {schemes}, but ran on {ran}"


def poison_free_memory():
    """Sets every bit of the allocator's free blocks, which gives NaN in each float type and -1 in each integer type."""
    blocks = [x for segment in torch.cuda.memory_snapshot() for x in segment["blocks"]]
    sizes = sorted((x["size"] for x in blocks if x["state"] == "inactive"), reverse=True)
    for block in [torch.empty(size, dtype=torch.uint8, device="cuda") for size in sizes]:
        block.fill_(255)
