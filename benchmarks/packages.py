"""Times AOTInductor packages that carry our kernels beside packages of the same code as written, on a GPU."""

import argparse
import itertools
import multiprocessing
import tempfile
from functools import partial
from pathlib import Path

import torch
import torch.nn.functional as F
from torch.export import Dim

import attnrewrite
from benchmarks.measure import median_times, relative_error


def causal(scores):
    at = torch.arange(scores.size(-1), device=scores.device)
    return at <= at[:, None]


class Capped(torch.nn.Module):
    def forward(self, q, k, v, lengths):
        scores = 50 * torch.tanh(q @ k.mT * q.size(-1) ** -0.5 / 50)
        return scores.masked_fill(~causal(scores), -torch.inf).softmax(-1) @ v


class Hstu(torch.nn.Module):
    def forward(self, q, k, v, lengths):
        weights = F.silu(q @ k.mT * q.size(-1) ** -0.5) / q.size(2)
        real = torch.arange(k.size(2), device=k.device) < lengths[:, None, None, None]
        return (weights * (causal(weights) & real)) @ v


SITES = {"soft cap": (Capped, (2, 16, 4096, 128)), "HSTU": (Hstu, (32, 4, 2048, 64))}
FORMS = "as written", "carried"


def inputs(site):
    torch.manual_seed(0)
    batch, _, length, _ = shape = SITES[site][1]
    lengths = torch.randint(1, length, (batch,), device="cuda")
    return *(torch.randn(shape, device="cuda").bfloat16() for _ in range(3)), lengths


def write(folder, site, form):
    """With a dynamic length. A package that is there already is kept."""
    if not (path := Path(folder, f"{site} {form}.pt2")).exists():
        axes = *[{2: Dim("length", max=8192)}] * 3, None
        program = torch.export.export(SITES[site][0](), inputs(site), dynamic_shapes=axes)
        if form == "carried":
            attnrewrite.package(program, path)
        else:
            torch._inductor.aoti_compile_and_package(program, package_path=str(path))
    return str(path)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", help="keeps the packages for the next run")
    kept = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch, multiprocessing.get_context("spawn").Pool(4) as pool:
        keys = list(itertools.product(SITES, FORMS))
        paths = dict(zip(keys, pool.starmap(partial(write, kept or scratch), keys), strict=True))
        for site, (model, shape) in SITES.items():
            calls = {form: torch._inductor.aoti_load_package(paths[site, form]) for form in FORMS}
            calls["backend"] = torch.compile(model(), backend="attnrewrite")
            steps = {form: partial(call, *inputs(site)) for form, call in calls.items()}
            error = relative_error([steps["carried"]()], [steps["backend"]()])
            times = ", ".join(f"{form} {ms:.3f} ms" for form, ms in median_times(steps, "cuda").items())
            print(f"{site} {shape}: {times}; carried and backend differ by {error:.1e}")


if __name__ == "__main__":
    main()
