"""The launches that a package carries. `tests/offline/test_packages.py` compiles and runs whole packages."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from attnrewrite.offline.carried import checks_offsets
from tests.helpers import TRITON_DEVICE, check, needs_triton
from tests.kernels import cases
from tests.offline.models import Wrapped
from tests.offline.shipped import SHIPPED, carrying, exported, inputs_of, other_sizes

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


@pytest.mark.parametrize("name", ["capped", "jagged_hstu"])
def test_only_offsets_need_the_example_to_compile(name):
    assert checks_offsets(carrying(exported(name)).graph_module) == (name == "jagged_hstu")


@pytest.mark.thinned(6)
@pytest.mark.parametrize("name", cases.CASES)
def test_fixed_sizes_in_triton(name):
    fn, args = cases.build(name)
    check(fn, *args, rewritten=launches(torch.export.export(Wrapped(fn), tuple(x.clone() for x in args))), train=False)


def test_they_compile_from_the_source_that_inductor_copies():
    command = [sys.executable, "-m", "tests.kernels.triton.carried_ahead_of_time", "jagged_hstu", "decoding"]
    environment = os.environ | {"TRITON_INTERPRET": "0"}
    done = subprocess.run(command, cwd=Path(__file__).parents[3], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    is_pipelined = dict(map(str.split, done.stdout.splitlines()))
    assert {"attnrewrite_work_list_kernel", "attnrewrite_split_forward_kernel"} < set(is_pipelined)
    assert is_pipelined["attnrewrite_forward_kernel"] == "True"
