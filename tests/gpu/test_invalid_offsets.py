"""An assertion on the device ends the process's use of the GPU, so each case has a process of its own."""

import subprocess
import sys

import pytest

from tests.production.programs import ROOT

pytestmark = pytest.mark.gpu
PROGRAM = """
import os, torch
from attnrewrite import functional

os.environ["ATTNREWRITE_KERNEL"] = {kernel!r}
x = torch.randn(20, 2, 64, device="cuda").half()
attend = lambda ends: functional.attention(x, x, x, cu_seqlens_q=ends, max_seqlen_q=10)
attend = torch.compile(attend) if {compiles} else attend
print("valid", attend(torch.tensor([0, 10, 10, 20], device="cuda")).isfinite().all().item(), flush=True)
try:
    print("returned", attend(torch.tensor({ends}, device="cuda")).sum().item())
except RuntimeError as error:
    print("raised", error, flush=True)
os._exit(0)
"""


@pytest.mark.parametrize(
    ("kernel", "ends", "compiles"),
    [
        ("triton", [0, 9, 5, 15], False),
        ("triton", [0, 11, 15, 20], True),
        ("triton", [-(2**63), 5, 9, 2**62], False),
        ("flash", [0, 5, 15, 21], False),
        ("flash", [-1, 5, 9, 12], True),
    ],
    ids=str,
)
def test_they_fail_an_assertion(kernel, ends, compiles):
    program = PROGRAM.format(kernel=kernel, ends=ends, compiles=compiles)
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, capture_output=True, text=True)
    assert "valid True\nraised" in done.stdout and "attnrewrite: the offsets" in done.stdout + done.stderr, done
