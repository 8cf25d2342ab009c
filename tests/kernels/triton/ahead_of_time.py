"""Compiles the kernels for GPUs that are not there, and prints what they need as JSON lines.

    python -m tests.kernels.triton.ahead_of_time sm_90 [--one-pass] [case ...]

The plans are the real ones, and stop short of the driver. A case such as `causal_64+tangent` is differentiated twice,
and one such as `causal_64+8bit` runs in 8 bits.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import warnings
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

from attnrewrite import functional
from attnrewrite.kernels import Offer, Rank
from attnrewrite.kernels.triton import TRITON, architectures, scheme
from attnrewrite.kernels.triton.launch import KernelDraft
from attnrewrite.kernels.triton.sm90 import audit
from attnrewrite.kernels.triton.sm90.one_pass import MIN_KEYS_FOR_A_QUERY
from attnrewrite.planning.eight_bits import judging
from attnrewrite.runtime.gpus import Gpu
from tests.derivatives import ways
from tests.helpers import INF, compiled, grid, padding, qkv, results, scores
from tests.jagged import programs
from tests.kernels import cases
from tests.kernels.test_remainders import differential
from tests.kernels.test_scan import retention
from tests.kernels.triton.gpus import SHARED_KB
from tests.patterns import products

DRIVER_CALLS = "cuLaunchKernelEx", "cuTensorMapEncodeTiled", "cuTensorMapReplaceAddress"
N = 512


def model_sized(fn, dim, *rest, dtype=torch.bfloat16, n=N, **shape):
    args = (*qkv(n, dim=dim, **shape), *rest)
    return fn, [x.to(dtype) if x.is_floating_point() else x for x in args]


def padded_groups(q, k, v, mask):
    return cases.added(q, k.repeat_interleave(2, 1), v.repeat_interleave(2, 1), mask.detach())


def everything(q, k, v, bias, gate, sink, keep):
    i, j = grid(q, k)
    s = (torch.tanh(scores(q, k)) + bias).masked_fill(~keep | ((i - 3) // 5 < j % 7), -1e4)
    s = torch.cat([s, sink.view(1, -1, 1, 1).expand(2, -1, N, 1)], -1).softmax(-1)[..., :-1]
    return torch.nn.functional.dropout(s * gate, 0.1) @ v


def with_dropout(q, k, v, keep):
    i, j = grid(q, k)
    return torch.nn.functional.dropout(scores(q, k).masked_fill(~keep | (j > i), -INF).softmax(-1), 0.1) @ v


def jagged(dim):
    def fn(q, k, v, offsets, targets):
        return programs.hstu(2 * N, 0.1, q, k, v, offsets, spelling="gather", num_targets=targets)

    tokens = [x.bfloat16() for x in programs.tokens(N, 4, dim, dim)]
    return fn, [*tokens, programs.offsets_of([N - 99, 99]), torch.tensor([3, 5])]


def packed(dim, tokens=N, limit=N):
    def fn(q, k, v, offsets):
        return functional.attention(q, k, v, cu_seqlens_q=offsets, max_seqlen_q=limit)

    return fn, [*(x.bfloat16() for x in programs.tokens(tokens, 4, dim, dim)), programs.offsets_of([tokens - 99, 99])]


def difference(dim):
    return model_sized(lambda q, k, v: differential(q, k, v[:, :4], 0.9), dim, heads=8, value_dim=2 * dim)


def by_distance():
    fn, args = products.CASES["disentangled"][0](N)
    return fn, [x.bfloat16() if x.is_floating_point() else x for x in args]


CAUSAL = cases.masked_by(lambda i, j: j <= i)
KEEP = padding([N, 99], N)
SLOPED = cases.CASES["learned_slopes"]()[0]
MODEL_SIZED = {
    "causal_64": lambda: model_sized(CAUSAL, 64),
    "causal_128": lambda: model_sized(CAUSAL, 128),
    "dense_128": lambda: model_sized(lambda q, k, v: scores(q, k).softmax(-1) @ v, 128, n=N + 8),
    "causal_256": lambda: model_sized(CAUSAL, 256),
    "padded_256": lambda: model_sized(padded_groups, 256, torch.zeros(2, 1, N, N), kv_heads=2),
    "latent_192": lambda: model_sized(lambda q, k, v: CAUSAL(q, k, v[..., :128]), 192),
    "causal_512": lambda: model_sized(CAUSAL, 512),
    "padded_576": lambda: model_sized(
        lambda q, k, v, mask: cases.added(q, k, k[..., :512], mask.detach()), 576, torch.zeros(2, 1, N, N)
    ),
    "causal_32": lambda: model_sized(CAUSAL, 32),
    "causal_72": lambda: model_sized(CAUSAL, 72),
    "silu_128": lambda: model_sized(lambda q, k, v: torch.nn.functional.silu(scores(q, k)).tril() / N @ v, 128),
    "product_64": lambda: model_sized(lambda q, k, v: scores(q, k) @ v, 64),
    "product_256": lambda: model_sized(lambda q, k, v: (scores(q, k) * k[..., 0].detach()[:, :, None]).tril() @ v, 256),
    "single_64": lambda: model_sized(CAUSAL, 64, dtype=torch.float32),
    "single_128": lambda: model_sized(CAUSAL, 128, dtype=torch.float32),
    "single_256": lambda: model_sized(CAUSAL, 256, dtype=torch.float32),
    "buffer_64": lambda: model_sized(cases.masked_by(lambda i, j, ones: ones != 0), 64, torch.ones(N, N)),
    "padded_128": lambda: model_sized(padded_groups, 128, torch.zeros(2, 1, N, N), kv_heads=2),
    "cap_128": lambda: model_sized(cases.CASES["cap"]()[0], 128),
    "slopes_128": lambda: model_sized(lambda q, k, v, s: SLOPED(q, k, v, s.detach()), 128, torch.ones(4)),
    "bias_64": lambda: model_sized(cases.added, 64, torch.zeros(1, 4, N, N), batch=4),
    "by_distance": by_distance,
    "teams_32": lambda: model_sized(cases.added, 32, torch.zeros(1, 4, N, N)),
    "windows_32": lambda: model_sized(cases.added, 32, torch.zeros(1, 4, 49, 49), n=49),
    "decode_128": lambda: model_sized(padded_groups, 128, torch.zeros(2, 1, 1, 4 * N), n=1, m=4 * N, kv_heads=2),
    "dropout_64": lambda: model_sized(with_dropout, 64, KEEP),
    "documents_128": lambda: model_sized(cases.CASES["documents"]()[0], 128, torch.arange(N) // 90),
    "image_64": lambda: model_sized(cases.masked_by(cases.near((4, 128), (1, 2))), 64),
    "image_128": lambda: model_sized(cases.masked_by(cases.near((4, 128), (1, 2))), 128),
    "jagged_64": lambda: jagged(64),
    "sigmoid_64": lambda: model_sized(lambda q, k, v, keep: (scores(q, k).sigmoid() * keep) @ v, 64, KEEP),
    "packed_64": lambda: packed(64),
    "packed_short_128": lambda: packed(128, limit=8 * N),
    "packed_long_128": lambda: packed(128, 8 * N, 8 * N),
    "everything_64": lambda: model_sized(
        lambda q, k, v, gate, sink, keep: everything(q, k, v, 0, gate.detach(), sink, keep),
        40,
        torch.ones(N),
        torch.ones(4),
        KEEP,
    ),
    "difference_64": lambda: difference(64),
    "difference_128": lambda: difference(128),
    "scan_128": lambda: model_sized(
        lambda q, k, v: retention(scores(q, k), *grid(q, k), -0.01, None) @ v, 128, batch=1, heads=1
    ),
    "csr_64": lambda: model_sized(with_dropout, 64, KEEP),
    "everything": lambda: model_sized(everything, 20, torch.zeros(4, N, N), torch.ones(N), torch.ones(4), KEEP),
}


class Driver:
    def __init__(self, arch):
        self.target = GPUTarget("hip", arch, 64) if arch.startswith("gfx") else GPUTarget("cuda", int(arch[3:]), 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def resources(kernel):
    found = on_amd(kernel) if "amdgcn" in kernel.asm else on_nvidia(kernel)
    return {"kernel": kernel.name, "shared": kernel.metadata.shared} | found


def on_amd(kernel):
    def number(name):
        return int(re.search(rf"\.{name}:\s+(\d+)", code)[1])

    product = re.search("v_mfma", code := kernel.asm["amdgcn"])
    registers, spilled = number("vgpr_count"), number("private_segment_fixed_size")
    return {
        "registers": registers,
        "spilled": spilled,
        "product": product and product[0],
        "assumes_small_tensors": "pointer_range" in kernel.asm["ttir"],
    }


def dumped(kernel, what):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, what, cubin.name], text=True)


def registers_and_stack(kernel):
    return map(int, re.search(r"REG:(\d+) STACK:(\d+)", dumped(kernel, "-res-usage")).groups())


def load(kernel, gpu):
    registers, stack = registers_and_stack(kernel)
    return 1, registers, stack // 4, 1024


def on_nvidia(kernel):
    code = dumped(kernel, "-sass") if "wgmma" in kernel.asm["ptx"] else ""
    overlaps_products = code.count("WARPGROUP.DEPBAR") < code.count("GMMA")  # or ptxas made each wait for the last
    registers, stack = registers_and_stack(kernel)
    product = re.search(r"tcgen05\.mma|wgmma\.mma_async|mma\.sync", kernel.asm["ptx"])
    return {
        "registers": registers,
        "spilled": stack,
        "product": product and product[0],
        "warps": re.findall(r"nvidia_mma<.*warpsPerCTA = \[(\d+), (\d+)\]", kernel.asm["ttgir"]),
        "pipelined": "cp.async" in kernel.asm["ptx"],
        "copy_engine": "cp.async.bulk.tensor" in kernel.asm["ptx"],
        "overlaps_products": overlaps_products,
        "unused_barriers": audit.unused_barriers(kernel.asm["ttgir"]),
        "fault": product and "wgmma" in product[0] and audit.first_fault(kernel.asm["cubin"]),
    }


@contextlib.contextmanager
def absent_gpu(arch, note=lambda launch, kernel: None, one_pass=False):
    """Kernels are compiled for it, and plans on CPU tensors call a driver that does nothing."""

    def compile_only(self, launch):
        note(launch, kernel := compile_kernel(self, launch))
        return kernel

    compile_kernel = KernelDraft.compile
    triton.runtime.driver.set_active(Driver(arch))
    gpu = Gpu(arch, SHARED_KB[arch] * 1024)
    library = mock.Mock(**dict.fromkeys(DRIVER_CALLS, lambda *_: 0))
    patches = (
        mock.patch.dict(os.environ, ATTNREWRITE_KERNEL="triton"),
        mock.patch.object(KernelDraft, "compile", compile_only),
        mock.patch.object(architectures, "gpu_of", lambda device: gpu),
        mock.patch("attnrewrite.kernels.triton.launch.gpu_of", lambda device: gpu),
        mock.patch("attnrewrite.kernels.triton.device.is_rocm", lambda: gpu.is_amd),
        mock.patch.multiple(CompiledKernel, _init_handles=mock.DEFAULT, __getitem__=lambda *_: lambda *_: None),
        mock.patch("torch.cuda.set_device"),
        mock.patch("attnrewrite.compat.cuda.current_stream", abs),
        mock.patch("attnrewrite.compat.triton_compiler.load", load),
        mock.patch("attnrewrite.runtime.driver.library", return_value=library),
        mock.patch.object(type(TRITON), "assess", return_value=Offer(Rank.TAILORED, "compiled only")),
        mock.patch("attnrewrite.kernels.triton.provider.missing_support", return_value=None),
        mock.patch("attnrewrite.kernels.triton.eight_bits.missing_support", return_value=None),
        mock.patch.object(judging.Judge, "__call__", lambda self, inputs: self._in_eight_bits(inputs)[:-1]),
        mock.patch("attnrewrite.kernels.triton.sm90.eight_bits.sharing_pays", return_value=True),
        mock.patch("attnrewrite.kernels.scan.fused.runs_on", return_value=True),
        mock.patch("attnrewrite.kernels.csr.provider._on_triton", return_value=True),
        mock.patch("attnrewrite.kernels.triton.portable.teams.MIN_PROGRAMS", 0),
        mock.patch("attnrewrite.kernels.triton.sm90.scheme.sharing_pays", return_value=True),
        mock.patch("attnrewrite.kernels.triton.portable.one_pass._pays", return_value=one_pass),
        mock.patch("attnrewrite.kernels.triton.sm90.one_pass._pays", return_value=one_pass),
        mock.patch.dict(MIN_KEYS_FOR_A_QUERY, dict.fromkeys(MIN_KEYS_FOR_A_QUERY, 0) if one_pass else {}),
        mock.patch("attnrewrite.kernels.triton.skipping.tile_map._sorted", lambda x, by_query: x),  # nothing wrote it
    )
    with contextlib.ExitStack() as stack:
        for patch in patches:
            stack.enter_context(patch)
        yield


def second_derivatives(fn):
    """Its backward pass takes the three kernels for tangents, and none of the ordinary ones."""

    def call(*args):
        f, floats = ways.of_floats(fn, args)
        return torch.func.jvp(f, floats, tuple(x.detach() for x in floats))[1]

    return call


def main(arch, names, one_pass):
    def note(launch, kernel):
        if kernel.hash not in seen:
            seen.add(kernel.hash)
            tile = [launch.arguments.get("OWN"), launch.arguments.get("OTHER"), *launch.options.values()]
            lines.append(json.dumps({"case": name, "tile": tile} | resources(kernel)))

    warnings.filterwarnings("error", "attnrewrite")
    as_in_a_large_model = mock.patch.object(scheme, "MIN_SCORES_FOR_TMA", 2 * 4 * N * N)
    with absent_gpu(arch, note, one_pass), as_in_a_large_model:
        for name in names or MODEL_SIZED:
            torch._dynamo.reset()
            plain = name.partition("+")[0]
            fn, args = MODEL_SIZED[plain]() if plain in MODEL_SIZED else cases.build(plain, torch.float16)
            fn = second_derivatives(fn) if name.endswith("+tangent") else fn
            precision = "8bit" if name.endswith("+8bit") else None
            seen, lines = set(), []
            kernel = next((x for x in ("csr", "scan") if name.startswith(x)), "triton")
            with mock.patch.dict(os.environ, ATTNREWRITE_KERNEL=kernel):
                results(compiled(fn, kernel=kernel, precision=precision), args, train=not precision)
            print(*sorted(lines), sep="\n", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], [x for x in sys.argv[2:] if x != "--one-pass"], "--one-pass" in sys.argv)
