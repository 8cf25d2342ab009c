"""Runs the cases for NCCL with gloo on the CPU, so that they can be checked without a GPU."""

import os

import pytest

from tests.gpu import test_distributed


@pytest.mark.skipif(test_distributed.ON_A_GPU or not os.environ.get("EXHAUSTIVE"), reason="needs EXHAUSTIVE=1, no GPU")
def test_with_gloo(tmp_path, monkeypatch):
    test_distributed.test_a_world_of_one(tmp_path, monkeypatch)
