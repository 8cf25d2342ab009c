import ctypes
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

from attnrewrite.files import CACHE_VARIABLE
from attnrewrite.kernels.cpp import build, run
from tests.helpers import check, check_fused, compiled, qkv
from tests.kernels import cases

SOURCE = 'extern "C" __attribute__((visibility("default"))) const int answer = 42;'


def answer(source=SOURCE):
    library = build.library(source)  # which is unloaded when nothing holds it
    return ctypes.c_int.in_dll(library, "answer").value


@pytest.fixture
def folder(tmp_path, monkeypatch, forget):
    monkeypatch.setenv(CACHE_VARIABLE, str(tmp_path))
    return tmp_path / "cpp"


def test_a_second_process_compiles_only_what_changed(folder, forget):
    assert answer() == 42
    (path,) = folder.iterdir()
    written = path.stat().st_mtime_ns
    forget()
    assert (answer(), answer(SOURCE.replace("42", "43"))) == (42, 43)
    assert path.stat().st_mtime_ns == written and len(list(folder.iterdir())) == 2


def test_other_instructions_get_another_file(folder, forget, monkeypatch):
    for lanes in (4, 8):
        monkeypatch.setattr(build, "vector_flags", lambda lanes=lanes: f"-DLANES={lanes}")
        forget()
        assert answer(SOURCE.replace("42", "LANES")) == lanes


def test_a_damaged_file_is_built_again(folder, forget):
    answer()
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    path.unlink()  # as this process has it mapped
    path.write_bytes(whole[:500])
    forget()
    assert answer() == 42 and whole in [x.read_bytes() for x in folder.iterdir()]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_library_is_unloaded_once_nothing_holds_it(folder, forget):
    assert build._outcome.cache_info().maxsize
    held, maps = build.library(SOURCE), Path("/proc/self/maps")
    forget()
    assert str(folder) in maps.read_text()
    del held
    assert str(folder) not in maps.read_text() and answer() == 42


def test_an_unwritable_folder_costs_a_warning(folder, caplog):
    folder.write_text("a file in its place")
    assert answer() == 42 and f"cannot keep compiled kernels in {folder}" in caplog.text


def test_threads_may_build_at_once(folder):
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(answer, [SOURCE] * 4)) == [42] * 4


def test_without_a_compiler_the_planner_passes_it_over(forget, monkeypatch):
    monkeypatch.setenv("CXX", "missing++")
    fn, args = cases.build("cap")
    site = check_fused(fn, *args)
    assert site.kernel == "tiled" and "CXX names 'missing++'" in site.alternatives["cpp"]


def test_a_broken_compiler_is_a_fault(forget, monkeypatch):
    monkeypatch.setenv("CXX", "false")
    fn, args = cases.build("cap")
    with pytest.raises(Exception, match=r"`cpp` fails \(.*false failed"):
        compiled(fn)(*args)
    with pytest.warns(UserWarning, match="`cpp` fails.*false failed"):
        assert check_fused(fn, *args, strict=False).kernel == "tiled"


def test_a_library_that_does_not_load_is_not_blamed_on_the_folder(folder, caplog):
    with pytest.raises(build.BuildError, match=r"does not load.*absent"):
        build.library(f"extern int absent; int* where = &absent; {SOURCE.replace('42', 'absent')}")
    assert not caplog.text and not list(folder.iterdir())


def test_dropout_has_no_stand_in_for_its_backward_pass(forget, monkeypatch):
    def f(q, k, v, bias):
        return torch.dropout((q @ k.mT + bias).softmax(-1), 0.5, True) @ v

    out = compiled(f, kernel="cpp")(*qkv(), torch.randn(4, 24, 24, requires_grad=True))
    monkeypatch.setattr(run, "source_of", lambda *_: "#error no")
    with pytest.raises(RuntimeError, match="No other kernel can repeat the dropout"):
        out.sum().backward()


@pytest.mark.parametrize("fails", ["forward", "backward"])
def test_tiled_stands_in_for_a_pass_that_fails_to_build(fails, forget, monkeypatch):
    real = run.source_of

    def source_of(spec, slots, learned):
        return "#error no" if bool(learned) == (fails == "backward") else real(spec, slots, learned)

    monkeypatch.setattr(run, "source_of", source_of)
    with pytest.warns(UserWarning, match="`cpp` fails, so `tiled` runs in its place.*error") as caught:
        check(cases.added, *qkv(), torch.randn(4, 24, 24), kernel="cpp", strict=False)
    assert len(caught) == 1
