"""AOTInductor packages that run without attnrewrite."""

import subprocess
import sys

import pytest
import torch
from click.testing import CliRunner
from torch import nn
from torch.export import Dim

import attnrewrite
from attnrewrite.cli import main
from tests.helpers import assert_within_contract, grid, scores
from tests.offline import shipped
from tests.offline.models import Model, export, inputs


def assert_runs_without_us(path, fn, calls, wide_fn=None):
    torch.save(calls, stored := path.with_suffix(".pt"))
    script = (
        "import sys; sys.modules['attnrewrite'] = None; import torch, torch._inductor.codecache;"
        "package = torch._inductor.aoti_load_package(sys.argv[1]);"
        "torch.save([package(*args) for args in torch.load(sys.argv[2])], sys.argv[2])"
    )
    done = subprocess.run([sys.executable, "-c", script, path, stored], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    with torch.no_grad():
        for args, got in zip(calls, torch.load(stored), strict=True):
            wide = [x.double() if x.is_floating_point() else x for x in args]
            assert_within_contract([got], [fn(*args)], [(wide_fn or fn)(*wide)])


def test_the_command_on_the_cpu(tmp_path):
    torch.export.save(export(model := Model()), source := tmp_path / "in.pt2")
    words = ["rewrite", str(source), "-o", str(tmp_path / "out.pt2"), "--portable", "--compile", "--force"]
    result = CliRunner().invoke(main, [*words, "--report", str(tmp_path / "report.json")])
    assert result.exit_code == 0, result.output
    sites = attnrewrite.Report.from_json((tmp_path / "report.json").read_text()).sites
    assert [site.kernel for site in sites] == ["sdpa", "sdpa"]
    wide = Model().eval().double()
    wide.load_state_dict(model.state_dict())
    assert_runs_without_us(tmp_path / "out.pt2", model, [inputs(), inputs(3, 40)], wide)


@pytest.mark.parametrize(
    ("output", "flags", "cause"),
    [
        ("in.pt2", ["--portable"], "named twice"),
        ("out.pt2", [], "add --portable"),
        ("out.pt2", ["--portable", "--target", "npu"], "not for 'npu'"),
        *[("out.pt2", ["--portable", "--target", "cuda"], "torch sees none")] * (not torch.cuda.is_available()),
    ],
)
def test_what_cannot_be_compiled_is_refused_and_nothing_is_written(output, flags, cause, tmp_path):
    torch.export.save(export(), source := tmp_path / "in.pt2")
    before = source.read_bytes()
    result = CliRunner().invoke(main, ["rewrite", str(source), "-o", str(tmp_path / output), "--compile", *flags])
    assert result.exit_code == 2 and cause in " ".join(result.output.split())
    assert list(tmp_path.iterdir()) == [source] and source.read_bytes() == before


def test_a_portable_file_for_a_gpu_points_to_packages():
    with attnrewrite.record() as report:
        attnrewrite.rewrite(shipped.exported("capped"), target="cuda", portable=True)
    assert "--compile" in report.sites[0].reason


def packaged_for_the_gpu(program, path):
    with attnrewrite.record() as report:
        attnrewrite.package(program, path, target="cuda", options={"force": True, "strict": True})
    return [site.kernel for site in report.sites]


@pytest.mark.gpu
@pytest.mark.parametrize("name", shipped.SHIPPED)
def test_it_carries_our_kernels(name, tmp_path):
    program = shipped.exported(name, torch.bfloat16)
    assert packaged_for_the_gpu(program, tmp_path / "package.pt2") == ["triton"]
    assert program.example_inputs[0][0].is_cpu
    sizes = *shipped.other_sizes(name), (2, 384)
    calls = [shipped.inputs_of(name, *size, torch.bfloat16, "cuda") for size in sizes]
    assert_runs_without_us(tmp_path / "package.pt2", shipped.SHIPPED[name][0], calls)


class Layers(nn.Module):
    """Inductor is free to lay out what it computes itself, such as these slices, and the kernels must still find it."""

    def __init__(self):
        super().__init__()
        self.project, self.table = nn.Linear(64, 3 * 64 + 3), nn.Parameter(torch.randn(2, 600, 600))

    def forward(self, x):
        n = x.size(1)
        for start in (3, 0):
            projected = torch.nn.functional.silu(self.project(x))[..., start : start + 3 * 64]
            q, k, v = projected.unflatten(-1, (3, 2, 32)).permute(2, 0, 3, 1, 4)
            i, j = grid(q, k)
            s = 30 * torch.tanh(scores(q, k) / 30) + self.table.cumsum(0)[:, :n, :n]
            x = x + (s.masked_fill(j > i, -torch.inf).softmax(-1) @ v).transpose(1, 2).flatten(2)
        return x


@pytest.mark.gpu
@pytest.mark.parametrize("axes", [None, {0: Dim("batch"), 1: Dim("length", max=500)}], ids=["fixed", "dynamic"])
def test_a_model_around_our_kernels(axes, tmp_path):
    model, wide = Layers().cuda().eval(), Layers().cuda().double()
    wide.load_state_dict(model.state_dict())
    calls = [(torch.randn(*size, 64, device="cuda"),) for size in [(2, 300), (3, 77), (1, 448)][: 3 if axes else 1]]
    program = torch.export.export(model, calls[0], dynamic_shapes=[axes])
    assert packaged_for_the_gpu(program, tmp_path / "package.pt2") == ["triton", "triton"]
    assert_runs_without_us(tmp_path / "package.pt2", model, calls, wide)
