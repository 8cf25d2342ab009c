"""Caches serve a second process, never serve another spec or release, and cost only time when they fail."""

import errno
import json
import os
import random
import uuid
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch._dynamo.utils import counters

import attnrewrite
from attnrewrite import files, functional
from attnrewrite.kernels.cpp import build
from attnrewrite.kernels.triton import launch, scheme
from attnrewrite.kernels.triton.architectures import new_draft
from attnrewrite.kernels.triton.codegen.build import build as build_triton
from attnrewrite.runtime import calls, timings
from benchmarks.measure import kernel_builds
from tests.helpers import (
    check_fused,
    forget_plans,
    needs_triton,
    qkv,
    results,
)
from tests.kernels.cpp.test_build import SOURCE, answer
from tests.offline.models import Wrapped
from tests.offline.test_rewrite import reloaded
from tests.production.programs import DEVICES, OURS, assert_right, python

CPU = torch.device("cpu")
PROCESS = """
import json, sys, torch
from torch._dynamo.utils import counters
from benchmarks.measure import kernel_builds
from tests.helpers import INF, check_fused, padding, qkv

device, kernel, scale = sys.argv[1], sys.argv[2], float(sys.argv[3])

def attention(q, k, v, keep):
    out = (q @ k.mT * scale).masked_fill(~keep, -INF).softmax(-1) @ v
    return out + q if q.is_cuda else out  # Inductor sets Triton's folder when it compiles a kernel of its own

args = [x.to(device, torch.float16) for x in qkv(200, dim=64)]
with kernel_builds(device) as builds:
    check_fused(attention, *args, padding([200, 70], 200).to(device), kernel=kernel, compiler="inductor", dynamic=False)
print(json.dumps({**builds, **counters["inductor"], **counters["aot_autograd"]}))
"""


def new_scale():
    """One that no cache has seen."""
    return random.SystemRandom().uniform(0.1, 0.2)


@DEVICES
def test_a_second_process_compiles_nothing(device, monkeypatch):
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    arguments = "-c", PROCESS, device, OURS[device], new_scale()
    cold, warm = (json.loads(python(*arguments).splitlines()[-1]) for _ in range(2))
    assert cold["compiled"] and cold["fxgraph_cache_miss"] == 2 and "autograd_cache_hit" not in cold, cold
    assert warm["needed"] == cold["needed"] and not warm["compiled"], warm
    assert (warm.get("autograd_cache_hit"), warm.get("fxgraph_cache_hit")) == (1, 2), warm


@pytest.fixture
def release(monkeypatch):
    """Call it to be a new release."""

    def release():
        read, home, line = Path.read_bytes, Path(attnrewrite.__file__), f"__version__ = {uuid.uuid4().hex!r}".encode()
        monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + line * (path == home))
        forget()

    def forget():
        files.fingerprint.cache_clear()
        calls.route_text.cache_clear()

    yield release
    forget()


def capped(scale):
    return lambda q, k, v: (q @ k.mT * scale).tanh().softmax(-1) @ v


def hits(fn, rewritten):
    """Whether a cache of torch's served the call. Its result must be right."""
    torch._dynamo.reset()
    counters.clear()
    with torch.no_grad():
        assert_right(results(rewritten, args := qkv(), False), fn, args, False)
    return bool(counters["aot_autograd"]["autograd_cache_hit"] or counters["inductor"]["fxgraph_cache_hit"])


@pytest.mark.parametrize("form", ["plain", "stored", "direct"])
def test_another_spec_release_or_kernel_is_compiled_anew(form, release, monkeypatch):
    def compile_with(scale):
        if form == "plain":
            return capped(scale), torch.compile(capped(scale), backend="attnrewrite", dynamic=False)
        if form == "direct":
            call = lambda *args: functional.attention(*args, scale=scale, window=(2, 1))  # noqa: E731
            return lambda *args: call(*(x.float() for x in args)).to(args[0].dtype), torch.compile(call, dynamic=False)
        program = attnrewrite.rewrite(torch.export.export(Wrapped(capped(scale)), qkv()), options={"force": True})
        assert "stored_attention" in str(program)
        return capped(scale), torch.compile(reloaded(program).module(), dynamic=False)

    monkeypatch.setenv("ATTNREWRITE_KERNEL", "tiled")
    release()
    first = compile_with(0.25)
    assert [hits(*first), hits(*first), hits(*compile_with(0.5))] == [False, True, False]
    monkeypatch.setenv("ATTNREWRITE_KERNEL", "cpp")
    assert not hits(*first)
    release()
    assert not hits(*first)


def test_the_fingerprint_follows_the_source(release, monkeypatch):
    release()
    before, read = files.fingerprint(), Path.read_bytes
    monkeypatch.setattr(Path, "read_bytes", lambda path: read(path) + b"#" * (path.name == "softmax.py"))
    files.fingerprint.cache_clear()
    assert files.fingerprint() != before


def test_a_changed_skeleton_is_built_anew(tmp_path, monkeypatch):
    monkeypatch.setenv(files.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(build, "SKELETON", tmp_path)
    monkeypatch.setattr(build, "_toolchain", build._toolchain.__wrapped__)
    monkeypatch.setattr(build, "_outcome", build._outcome.__wrapped__)
    for number in (1, 2):
        (tmp_path / "number.h").write_text(f"#define NUMBER {number}")
        assert answer(f'#include "number.h"\n{SOURCE.replace("42", "NUMBER")}') == number


def fastest(**times):
    return timings.fastest({}, {name: lambda ms=ms: ms for name, ms in times.items()}, CPU)


def test_another_release_is_timed_anew(release, tmp_path, monkeypatch):
    monkeypatch.setenv(files.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(timings, "milliseconds", lambda ms, device: ms)
    assert fastest(a=1.0, b=2.0) == fastest(a=3.0, b=2.0) == "a"
    release()
    assert fastest(a=3.0, b=2.0) == "b"


@pytest.mark.parametrize(("call", "code"), [("os.fsync", errno.ENOSPC), ("pathlib.Path.mkdir", errno.EROFS)])
def test_a_full_or_read_only_folder_costs_one_warning_for_each_cache(call, code, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv(files.CACHE_VARIABLE, str(tmp_path))
    monkeypatch.setattr(timings, "milliseconds", lambda ms, device: ms)
    with mock.patch(call, side_effect=OSError(code, os.strerror(code))):
        assert [answer(f"{SOURCE} // {code} {n}") for n in range(2)] == [42, 42]
        assert [fastest(a=2.0, b=1.0), fastest(c=1.0, d=2.0)] == ["b", "c"]
    assert caplog.text.count(os.strerror(code)) == 2
    assert not [x for x in tmp_path.rglob("*") if x.is_file()]


def spoil(folder, how):
    if how == "no folder":
        folder.rename(folder.with_name("moved"))
        folder.write_text("a file in its place")
    for path in folder.rglob("[!_]*.json") if how == "damaged" else ():
        path.write_text("{")


def built_launch():
    draft = new_draft([], CPU, True)
    made = draft.launch(mock.MagicMock(), "kernel", 1, {})
    draft.build()
    return made


@needs_triton
@pytest.mark.parametrize("how", ["no folder", "damaged"])
def test_a_launch_outlasts_tritons_cache(how, tmp_path, monkeypatch, caplog):
    from triton.runtime.cache import get_cache_manager

    def warmup(*_, **__):
        cache = get_cache_manager("00")
        json.loads(Path(cache.get_file("kernel.json") or cache.put("{}", "kernel.json")).read_text())
        return mock.DEFAULT

    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "triton"))
    monkeypatch.setattr(launch.KernelDraft, "compile", warmup)
    warmup()
    spoil(folder, how)
    assert not any(built_launch().error for _ in range(2))
    assert caplog.text.count(str(folder)) == 1 and os.environ["TRITON_CACHE_DIR"] == str(folder)


@needs_triton
def test_kernels_are_kept_in_one_folder_whether_or_not_inductor_has_compiled(tmp_path, monkeypatch):
    from triton.runtime.cache import get_cache_manager

    def warmup(*_, **__):
        folders.append(Path(get_cache_manager("00").cache_dir).parent)
        return mock.DEFAULT

    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("TRITON_CACHE_DIR", raising=False)
    monkeypatch.setattr(launch.KernelDraft, "compile", warmup)
    folders = []
    built_launch()
    assert "TRITON_CACHE_DIR" not in os.environ
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "triton" / "0"))
    built_launch()
    assert folders == [tmp_path / "triton" / "0"] * 2


@pytest.mark.gpu
def test_a_kernel_outlasts_tritons_cache(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(folder := tmp_path / "triton"))
    fn, args = capped(0.25), [x.to("cuda", torch.float16) for x in qkv(100, dim=64)]
    for how in ("whole", "damaged", "no folder"):
        spoil(folder, how)
        torch._dynamo.reset()
        for cached in (build_triton, scheme.kernels_of, launch._warn):
            cached.cache_clear()
        forget_plans()
        caplog.clear()
        with kernel_builds("cuda") as builds:
            check_fused(fn, *args, kernel="triton", train=False)
        assert builds["compiled"] and caplog.text.count("is damaged or cannot be written") == (how != "whole")
