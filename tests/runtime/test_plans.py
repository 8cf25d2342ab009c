"""Launch plans: which calls they serve, and what they hand to the driver."""

import ctypes
import operator
import struct
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from attnrewrite.compat import cuda
from attnrewrite.kernels.triton import scheme
from attnrewrite.runtime import driver
from attnrewrite.runtime.numbers import greatest, least
from attnrewrite.runtime.plans import Draft, LaunchPlans
from tests.helpers import compiled
from tests.kernels.cases import build

CPU = torch.device("cpu")
STEPS = [operator.add, operator.sub, operator.mul, operator.or_, least, greatest, max, min]
STEPS += [lambda a, b: a // (abs(b) + 1), lambda a, b: a % (abs(b) + 1), lambda a, b: -a if b else int(a)]
STEPS += [lambda a, b: a + 1 if a == b else b, lambda a, b: a if a <= b != 3 else 7 - b]
NUMBERS = st.lists(st.integers(-3, 4), min_size=3, max_size=3)


def plans_for(describe):
    def bind(arguments, exact):
        draft = Draft(arguments, CPU, exact)
        return draft.finish([], describe(*draft.arguments))

    return LaunchPlans(bind)


@given(
    st.lists(st.tuples(st.sampled_from(STEPS), st.integers(0, 99), st.integers(0, 99)), max_size=8), st.lists(NUMBERS)
)
def test_a_plan_computes_what_its_code_would_or_refuses(steps, calls):
    def compute(numbers):
        values = [*numbers, 0, 1, -2]
        for step, a, b in steps:
            values.append(step(values[a % len(values)], values[b % len(values)]))
        return values

    plans = plans_for(compute)
    assert [plans(numbers) for numbers in calls] == list(map(compute, calls))


def test_one_plan_serves_all_lengths_with_the_same_decisions():
    plans = plans_for(lambda x: [x.new_empty([(x.size(0) + 63) // 64 if x.size(0) > 100 else 1, x.size(1)])])
    for rows in (101, 5, 7000, 100, 129, 101, 333):
        assert plans(torch.empty(rows, rows % 7))[0].shape == (-(-rows // 64) if rows > 100 else 1, rows % 7)
    assert len(plans.plans) == 3  # the first is exact


def test_a_plan_refuses_other_kinds_of_arguments():
    plans, x = plans_for(lambda x, more: [x and x.starts_aligned]), torch.empty(8)
    calls = [(x, []), (x[1:], []), (x.half(), []), (x[None], []), (None, []), (x, [x]), (x, [x, x]), (x, [None])]
    for count, arguments in enumerate(calls, 1):
        plans(*arguments)
        assert len(plans.plans) == count
    with pytest.raises(ValueError, match="on meta and on cpu"):
        Draft([x], torch.device("meta"))


def test_a_plan_follows_a_setting_and_applies_functions_anew():
    plans = plans_for(lambda x: [x.draft.apply(torch.neg if x.draft.depends_on(torch.is_grad_enabled) else abs, x)])
    for x, on in zip(torch.randn(4, 5), [True, False] * 2, strict=True):
        with torch.set_grad_enabled(on):
            assert torch.equal(plans(x)[0], -x if on else abs(x))


def test_scratch_tensors_lie_apart_in_one_allocation():
    plans = plans_for(lambda x: [x.draft.new_scratch((x.size(0), 3), kind) for kind in (torch.int8, torch.int64)])
    for rows in (5, 171, 1000):
        first, second = plans(torch.empty(rows))
        assert first.shape == second.shape == (rows, 3) and second.dtype == torch.int64
        assert second.data_ptr() - first.data_ptr() == -(-3 * rows // 512) * 512


def test_a_plan_runs_on_the_gpu_of_its_tensors(monkeypatch):
    current = [0]
    switch = {"__enter__": lambda _: current.append(1), "__exit__": lambda *_: not current.pop()}
    monkeypatch.setattr(torch.cuda, "device", lambda gpu: type("Guard", (), switch)())
    monkeypatch.setattr(cuda, "current_gpu", lambda: current[-1])
    draft = Draft([5], torch.device("cuda", 1))
    assert draft.finish([], [draft.apply(cuda.current_gpu)])(5) == [1] and current == [0]


def read(pointer, layout):
    return struct.unpack(layout, ctypes.string_at(getattr(pointer, "value", pointer), struct.calcsize(layout)))


@pytest.fixture
def library(monkeypatch):
    """A driver that notes what it is given, at the time of each call."""

    def launch(config, handle, parameters, extra):
        tensor_map, length, address = read(parameters, "3Q")
        seen.append((read(config, "7I4xQ8xI"), handle.value, *read(length, "i"), *read(address, "Q")))
        seen.append(read(tensor_map, "2Q"))
        return errors.pop() if errors else 0

    def encode(made, kind, rank, address, lengths, strides, box, ones, *options):
        seen.append((kind, address.value, read(lengths, "2Q"), read(strides, "Q"), read(box, "2I"), options))
        ctypes.memset(made, 255, driver.TENSOR_MAP)
        return made.value % 64

    seen, errors = [], []
    double = mock.Mock(cuLaunchKernelEx=launch, cuTensorMapEncodeTiled=encode, **{"cuCtxSetCurrent.return_value": 0})
    double.cuTensorMapReplaceAddress = lambda made, address: seen.append(address.value) or 0
    monkeypatch.setattr(driver, "library", lambda: double)
    monkeypatch.setattr(cuda, "current_stream", lambda gpu: 77)
    return SimpleNamespace(seen=seen, errors=errors, double=double)


def launching_plan(x, exact=False):
    draft = Draft([x], CPU, exact)
    (x,), launches = draft.arguments, driver.Launches(draft.source, 0)
    address, how = str(x.address), driver.TensorMap(9, 2, 3, [64, 32])
    tensor_map = launches.tensor_map(address, x.shape, x.strides, how, x.size(0) < 100)
    arguments = tensor_map, launches.integer(x.size(0) - 200, 4), launches.integer(address)
    launches.launch(driver.Kernel(5, 128, 1024), (x.size(0) + 63) // 64, True, arguments)
    return draft.finish(launches.lines(), [])


def test_the_driver_gets_the_numbers_of_each_call(library):
    plan = launching_plan(torch.empty(130, 32))
    for x in (torch.empty(130, 32), torch.empty(500, 48)[:, :40]):
        library.seen.clear()
        assert plan(x) == []
        assert library.seen == [
            (9, x.data_ptr(), tuple(x.shape[::-1]), (2 * x.stride(0),), (32, 64), (0, 3, 2, 0)),
            ((-(-len(x) // 64), 1, 1, 128, 1, 1, 1024, 77, 1), 5, len(x) - 200, x.data_ptr()),
            (2**64 - 1, 2**64 - 1),
        ]


def test_an_exact_plan_only_replaces_the_address_in_a_descriptor(library):
    plan = launching_plan(torch.empty(130, 32), exact=True)
    assert library.seen.pop() == (9, None, (32, 130), (64,), (32, 64), (0, 3, 2, 0))
    assert plan(torch.empty(131, 32)) is None and plan(x := torch.empty(130, 32)) == []
    assert library.seen[:2] == [x.data_ptr(), ((3, 1, 1, 128, 1, 1, 1024, 77, 1), 5, -70, x.data_ptr())]


def test_a_small_tensor_gets_its_descriptor_mended(library):
    launching_plan(x := torch.empty(5, 32))(x)
    assert library.seen[-1] == (2**64 - 1, 2**64 - 1 - driver.FAULTY_BIT)


def test_a_number_that_outgrows_its_parameter_launches_nothing(library):
    plan = launching_plan(torch.empty(130, 32))
    assert plan(torch.empty(1, 32).expand(2**31 + 200, -1)) is None and not library.seen


def test_errors_of_the_driver(library):
    plan = launching_plan(x := torch.empty(130, 32))
    library.errors.append(driver.INVALID_CONTEXT)
    assert plan(x) == [] and library.double.cuCtxSetCurrent.call_count == 1
    for error, kind in ((driver.OUT_OF_MEMORY, torch.OutOfMemoryError), (1, RuntimeError)):
        library.errors.append(error)
        with pytest.raises(kind, match=f"CUDA error {error}"):
            plan(x)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal", "padding_as_data", "chunks_by_formula", "learned_bias", "one_query"])
def test_plans_follow_their_inputs_on_any_stream_and_thread(name, monkeypatch):
    def step():
        leaves = [x.requires_grad_() for x in args if x.is_floating_point()]
        got, want = ([out := f(*args), *torch.autograd.grad(out, leaves, out.detach() / 2)] for f in (rewritten, fn))
        torch.testing.assert_close(got, want, atol=0.05, rtol=0.02)

    monkeypatch.setattr(scheme, "MIN_SCORES_FOR_TMA", 0)
    fn, args = build(name, torch.float16, "cuda")
    rewritten = compiled(fn, kernel="triton", compiler="inductor")
    for stream in [torch.cuda.current_stream()] * 4 + [torch.cuda.Stream()] * 4:
        with torch.cuda.stream(stream):
            args = [x.detach().roll(1, 0) * 0.9 if x.is_floating_point() else x.roll(1, 0) for x in args]
            step()
        torch.cuda.synchronize()
    with ThreadPoolExecutor(1) as pool:
        pool.submit(step).result()
