"""The runner of the distributed tests."""

import os
import signal
import sys
import threading

import pytest
import torch
import torch.distributed as dist

from tests.distributed import ranks


def case_second_rank_crashes():
    groups = dist.group.WORLD, dist.new_group()
    assert [x._get_backend(torch.device("cpu")).options._threads for x in groups] == [1, 1]
    dist.barrier()
    if dist.get_rank() == 1:
        os.kill(os.getpid(), signal.SIGSEGV)
    threading.Event().wait()


def test_a_crash_is_reported_with_its_rank_and_stack(tmp_path):
    with pytest.raises(AssertionError, match=r"(?s)^rank 1 ended with -11.*Segmentation fault.*in case_second_rank"):
        ranks.run(sys.modules[__name__], 2, tmp_path)
