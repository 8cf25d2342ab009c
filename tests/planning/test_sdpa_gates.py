"""Where PyTorch itself would not use cuDNN, and where its flash operators have been replaced."""

from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn import attention

import attnrewrite
from attnrewrite.kernels import Target
from attnrewrite.kernels.sdpa import gpu
from attnrewrite.planning import dispatch
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import plan
from tests.doubles import pretend
from tests.helpers import check, compiled, qkv, scores
from tests.planning.test_planner import AMPERE, BLACKWELL, CAUSAL, hardware, operands  # noqa: F401


def choice(spec=CAUSAL, target=BLACKWELL):
    return plan(spec, operands(length=2048), target, Options(kernel=("sdpa",)))


@pytest.fixture
def activate(monkeypatch):
    """Goes through PyTorch's registry, with an override that changes no operator."""
    monkeypatch.setitem(attention._registry._FLASH_ATTENTION_IMPLS, "FA4", lambda: SimpleNamespace(remove=lambda: None))
    monkeypatch.setattr(attention._registry, "_FLASH_ATTENTION_ACTIVE", None)
    return lambda: attention.activate_flash_attention_impl("FA4")


@pytest.mark.parametrize(("version", "variant"), [(9_15_00, "flash"), (9_15_01, "cudnn"), (None, "flash")])
def test_versions_of_cudnn(version, variant, monkeypatch):
    monkeypatch.setattr(gpu.cudnn, "version", lambda: version)
    assert choice().provider.variant == variant


def test_a_cudnn_that_pytorch_rejects_is_passed_over(monkeypatch):
    def version():
        raise RuntimeError("cuDNN version incompatibility")

    monkeypatch.setattr(gpu.cudnn, "version", version)
    assert choice().provider.variant == "flash"


@pytest.mark.parametrize(
    ("capability", "toolkit", "variant"),
    [((10, 3), "12.8", "cudnn"), ((10, 1), "12.8", "flash"), ((10, 7), "13.0", "cudnn"), ((11, 0), "13.0", "flash")],
)
def test_gpus_that_prefer_cudnn(capability, toolkit, variant, monkeypatch):
    monkeypatch.setattr(torch.version, "cuda", toolkit)
    assert choice(target=Target("cuda", capability)).provider.variant == variant


def test_pytorchs_variable_puts_cudnn_last(monkeypatch):
    monkeypatch.setenv("TORCH_CUDNN_SDPA_DEPRIORITIZED", "1")
    assert choice().provider.variant == "flash"


@pytest.mark.parametrize(("rate", "variant"), [(0.1, "flash"), (0.125, "cudnn")])
def test_cudnn_gets_no_rate_of_dropout_that_it_may_round(rate, variant):
    assert choice(replace(CAUSAL, dropout=rate)).provider.variant == variant


@pytest.mark.parametrize("rate", [0.0, 0.1])
def test_replaced_flash_operators_are_not_called(rate, activate):
    assert choice(replace(CAUSAL, dropout=rate), AMPERE).provider.variant == "flash"
    activate()
    chosen = choice(replace(CAUSAL, dropout=rate), AMPERE)
    assert chosen.provider.variant == "efficient" and "FA4" in chosen.alternatives["flash"]


def test_a_direct_call_is_planned_again_once_they_are_replaced(activate, monkeypatch):
    pretend(monkeypatch, AMPERE)
    assert dispatch.choose(CAUSAL, operands(), kernel=("sdpa",))[0].variant == "flash"
    activate()
    assert dispatch.choose(CAUSAL, operands(), kernel=("sdpa",))[0].variant == "efficient"


def test_a_graph_is_compiled_again_once_they_are_replaced(activate, monkeypatch):
    def forward(self, q, k, v, bias, dropout, causal, scale):
        assert self.variant != "flash" or not attention.current_flash_attention_impl()
        return torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, k, v, scale=scale)

    def dense(q, k, v):
        return scores(q, k).softmax(-1) @ v

    pretend(monkeypatch, AMPERE)
    for kernel in (gpu.Flash, gpu.Efficient):
        monkeypatch.setattr(kernel, "forward", forward)
    rewritten, args = compiled(dense, kernel="sdpa"), [x.half() for x in qkv()]
    with attnrewrite.record() as report:
        for step in (lambda: None, lambda: None, activate):
            step()
            check(dense, *args, rewritten=rewritten, train=False)
    assert ["memory-efficient" in site.reason for site in report.sites] == [False, True]
