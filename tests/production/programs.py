"""What the tests of this package share."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from tests.helpers import TRITON_DEVICE, assert_within_contract, needs_triton, qkv, results
from tests.kernels.cases import masked_by

ROOT = Path(__file__).parents[2]
CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
DEVICES = pytest.mark.parametrize("device", ["cpu", CUDA])
ON_A_GPU = [pytest.mark.gpu] * (TRITON_DEVICE == "cuda")
TRITON = pytest.param("triton", marks=[needs_triton, *ON_A_GPU])
OURS = {"cpu": "cpp", "cuda": "triton"}
MASKED = {
    "padding": masked_by(lambda i, j, keep: keep),
    "documents": masked_by(lambda i, j, ids: (j <= i) & (ids[:, None, :, None] == ids[:, None, None])),
    "dense": masked_by(lambda i, j, keep: keep),
}


def inputs(mask, device):
    """Each call gives a mask with other empty tiles. On a GPU they are large enough for the Hopper kernels."""
    length, heads, dim, dtype = (2048, 8, 64, torch.bfloat16) if device == "cuda" else (160, 2, 16, torch.float32)
    if mask == "padding":
        keep = torch.arange(length) < torch.randint(1, length, (2, 1, 1, 1))
    elif mask == "documents":
        keep = (torch.rand(2, length) < 4 / length).cumsum(1)
    else:
        blocks = torch.arange(length) * 8 // length
        keep = (torch.rand(8, 8) < 0.4)[blocks][:, blocks] & (torch.rand(length, length) < 0.9)
        keep.fill_diagonal_(True)
    return [*(x.to(device, dtype) for x in qkv(length, dim=dim, heads=heads)), keep.to(device)]


def assert_right(got, fn, args, train=True):
    wide = torch.float64 if args[0].dtype == torch.float32 else torch.float32
    assert_within_contract(got, results(fn, args, train), results(fn, args, train, wide))


def python(*arguments, folder=ROOT):
    """Runs a new process that imports from the folder, and returns what it prints."""
    path = os.pathsep.join(filter(None, (str(folder), os.environ.get("PYTHONPATH"))))
    options = {"cwd": folder, "env": os.environ | {"PYTHONPATH": path}, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, *map(str, arguments)], **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout
