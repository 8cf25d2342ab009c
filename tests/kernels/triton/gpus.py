"""The GPUs that kernels are compiled for ahead of time, with the shared memory of a program."""

SHARED_KB = {"sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_100": 227, "sm_120": 99, "gfx942": 64}
