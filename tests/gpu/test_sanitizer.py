"""NVIDIA's compute-sanitizer on a small program of each scheme. Run as a module, this file is that program."""

import faulthandler
import os
import subprocess
import sys
from unittest import mock

import pytest

from attnrewrite.kernels.triton import scheme
from attnrewrite.kernels.triton.sm90 import scheme as sm90
from tests.eight_bits.checks import in_eight_bits, tokens
from tests.gpu import programs, test_eight_bits
from tests.gpu.watching import as_meant_for, expecting
from tests.helpers import compiled, results
from tests.kernels.cases import masked_by, near
from tests.production.programs import ROOT

pytestmark = pytest.mark.gpu
SMALL = 2**21  # scores
FAMILIES = ["hopper", "empty_key_blocks", "one_pass", "one_pass_empty_key_blocks", "jagged", "plain", "split", "pooled"]
FAMILIES += ["strips", "relay", "boxes", "plain_boxes", "sparse", "buckets", "chosen_blocks", "wide", "teams"]
PATIENCE = 150  # seconds


@pytest.mark.parametrize("family", [*FAMILIES, pytest.param("eight_bits", marks=test_eight_bits.needs_float8)])
def test_every_access_is_in_bounds(family):
    command = ["compute-sanitizer", "--tool=memcheck", "--error-exitcode=1", "--report-api-errors=no"]
    command += ["--launch-timeout=0"]  # or it gives up after 10 s of imports, and the program waits for it for ever
    command += ["--target-processes=application-only", sys.executable, "-m", __name__, family]
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}  # or all tensors would be one allocation
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=PATIENCE + 30)
    assert done.returncode == 0 and "ERROR SUMMARY: 0 errors" in done.stdout, done.stdout[:3000] + done.stderr[-3000:]


def run(family):
    """On a single multiprocessor, so that each program still draws many items."""
    program = programs.build(family, 0, scores=SMALL)
    with (
        mock.patch.object(scheme, "MIN_SCORES_FOR_TMA", 0),
        mock.patch.object(sm90, "multiprocessors", lambda device: 1),
        as_meant_for(family),
        expecting(program.schemes),
    ):
        got = results(compiled(program.function, False, kernel=program.kernel), program.calls[0], True)
    assert all(x.isfinite().all() for x in got)


def run_in_eight_bits():
    """The boxes have gaps, and one head is redone in half precision."""
    q, k, v = tokens(21 * 38, dim=72)
    k[:, 1, 5] *= 200
    with mock.patch.object(scheme, "MIN_SCORES_FOR_TMA", 0), expecting({test_eight_bits.HOPPER}):
        assert in_eight_bits(masked_by(near((21, 38), (4, 4))))(q, k, v).isfinite().all()


if __name__ == "__main__":
    faulthandler.dump_traceback_later(PATIENCE, exit=True)  # a kernel that hangs fails its test
    if sys.argv[1] == "eight_bits":
        run_in_eight_bits()
    else:
        run(sys.argv[1])
