"""Prints the name of each step that leaves the process's state as it was. It needs a process without attnrewrite."""

import os
import random
import warnings
from unittest import mock

import pytest
import torch
import torch._inductor.config
from torch.utils._python_dispatch import is_in_torch_dispatch_mode


def in_order(value):
    """A copy of a set may list its items in another order."""
    return sorted(map(repr, value)) if isinstance(value, set) else repr(value)


def state():
    cuda, found = torch.backends.cuda, {}
    for config in (torch._inductor.config, torch._dynamo.config, torch._functorch.config):
        found |= {(config.__name__, name): in_order(x) for name, x in config.get_config_copy().items()}
    found |= {x: getattr(cuda, f"{x}_sdp_enabled")() for x in ("flash", "mem_efficient", "math", "cudnn")}
    return dict(os.environ) | found | {
        "precision": (torch.get_float32_matmul_precision(), cuda.matmul.fp32_precision, torch.get_default_dtype()),
        "modes": (torch.is_grad_enabled(), torch.is_autocast_enabled("cpu"), is_in_torch_dispatch_mode()),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "random": (torch.get_rng_state().tolist(), random.getstate()),
        "threads": (torch.get_num_threads(), torch.get_num_interop_threads()),
        "denormals": (torch.tensor(1e-30) * 1e-10).item(),
    }  # fmt: skip


def attention(q, keep):
    return (q @ q.mT).masked_fill(~keep, -torch.inf).softmax(-1) @ q


def main():
    def train(**options):
        torch._dynamo.reset()
        torch.compile(attention, backend="attnrewrite", options={"kernel": "cpp"} | options)(q, keep).backward(q)

    def passed(step):
        after = state()
        assert not (changed := [x for x in before | after if before.get(x) != after.get(x)]), (step, changed)
        print(step)

    q, keep = torch.randn(1, 2, 32, 16, requires_grad=True), torch.ones(32, 32, dtype=torch.bool).tril()
    torch.compile(torch.logical_not)(keep)  # Inductor sets variables of its own
    before = state()
    import attnrewrite

    passed("import")
    train(max_autotune=True)
    passed("compile")
    assert attnrewrite.explain(attention, q, keep).sites
    passed("explain")
    with mock.patch("attnrewrite.kernels.cpp.run._formulas", side_effect=RuntimeError("no way")):
        with warnings.catch_warnings(record=True) as caught:
            train(compiler="eager")
        assert any("runs in its place" in str(x.message) for x in caught)
        passed("fail")
        with pytest.raises(RuntimeError, match="no way"):
            train(compiler="eager", strict=True)
        passed("raise")


if __name__ == "__main__":
    main()
