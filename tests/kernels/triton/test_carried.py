"""The launches that a package carries. `tests/offline/test_packages.py` compiles and runs whole packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch.export import Dim

from attnrewrite.kernels.triton.carried import forward
from attnrewrite.offline.carried import checks_offsets
from attnrewrite.offline.programs import rewrite_exported
from attnrewrite.planning.options import Options
from attnrewrite.planning.planner import Plan
from tests.helpers import TRITON_DEVICE, check, needs_triton, qkv
from tests.kernels import cases
from tests.offline.models import Wrapped
from tests.offline.shipped import BATCH, LENGTH, SHIPPED, capped, carrying, exported, inputs_of, other_sizes

pytestmark = [needs_triton, pytest.mark.skipif(TRITON_DEVICE == "cuda", reason="for Triton's interpreter")]


def launches(program):
    """Decomposing it traces the launches, and would raise for a guard on a dynamic size."""
    program = carrying(program).run_decompositions()
    targets = [str(x.target) for x in program.graph.nodes]
    assert "triton_kernel_wrapper_functional" in targets and not any("attnrewrite" in x for x in targets)
    return program.module()


@pytest.mark.parametrize("name", SHIPPED)
def test_one_trace_serves_other_sizes(name):
    module = launches(exported(name))
    for batch, n in other_sizes(name):
        check(SHIPPED[name][0], *inputs_of(name, batch, n), rewritten=module, train=False)


@pytest.mark.parametrize("name", ["capped", "padded_hstu", "decoding"])
def test_empty_inputs(name):
    module, whole = launches(exported(name)), inputs_of(name, 2, 70)
    for emptied in (BATCH, LENGTH):
        axes = [next((axis for axis, size in sizes.items() if size is emptied), None) for sizes in SHIPPED[name][2]]
        args = [x if axis is None else x.narrow(axis, 0, 0).clone() for x, axis in zip(whole, axes, strict=True)]
        torch.testing.assert_close(module(*args), SHIPPED[name][0](*args))


def test_few_queries_of_a_number_that_varies():
    few = [({2: Dim("queries", max=8)}, None, None)]
    module = launches(torch.export.export(Wrapped(capped), qkv(4, 300, heads=2, kv_heads=1), dynamic_shapes=few))
    check(capped, *qkv(7, 300, heads=2, kv_heads=1), rewritten=module, train=False)


def test_a_kernel_that_would_depend_on_a_dynamic_size_is_refused():
    def planner(spec, operands, target, *rest):
        return Plan(None, None, forward.refusal(spec, operands, target).reason, {})

    attend, heads = cases.masked_by(lambda i, j: j <= i), [({1: Dim("heads")},) * 3]
    program = torch.export.export(Wrapped(attend), qkv(), dynamic_shapes=heads)
    (site,) = rewrite_exported(program, planner, Options(force=True, strict=True))[1].sites
    assert "would depend on the example's value" in site.reason


@pytest.mark.parametrize("name", ["capped", "jagged_hstu"])
def test_only_offsets_need_the_example_to_compile(name):
    assert checks_offsets(carrying(exported(name)).graph_module) == (name == "jagged_hstu")


@pytest.mark.thinned(6)
@pytest.mark.parametrize("name", cases.CASES)
def test_fixed_sizes_in_triton(name):
    fn, args = cases.build(name)
    check(fn, *args, rewritten=launches(torch.export.export(Wrapped(fn), tuple(x.clone() for x in args))), train=False)


@pytest.mark.parametrize("arch", ["sm_90", "sm_80"])
def test_they_compile_from_the_source_that_inductor_copies(arch):
    command = [sys.executable, "-m", "tests.kernels.triton.carried_ahead_of_time", arch, "jagged_hstu", "decoding"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    is_pipelined = dict(map(str.split, done.stdout.splitlines()))
    assert {"attnrewrite_work_list_kernel", "attnrewrite_split_forward_kernel"} < set(is_pipelined)
    assert is_pipelined["attnrewrite_forward_kernel"] == "True"
