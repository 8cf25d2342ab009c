"""The private torch APIs that graph capture and launches need, in one place, because they move between versions."""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, TypeVar

import sympy
import torch
from torch import fx
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, guard_or_false, statically_known_true
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _pop_mode, _push_mode

from ..spec.isolation import isolated

F = TypeVar("F", bound=Callable[..., Any])
Operator = torch._ops.OpOverload
OperatorPacket = torch._ops.OpOverloadPacket
HigherOrderOperator = torch._ops.HigherOrderOperator

SET_GRAD_ENABLED = torch._C._set_grad_enabled
ENTER_AUTOCAST = torch.amp.autocast_mode._enter_autocast
EXIT_AUTOCAST = torch.amp.autocast_mode._exit_autocast
ENTER_INFERENCE = torch.autograd.grad_mode._enter_inference_mode
EXIT_INFERENCE = torch.autograd.grad_mode._exit_inference_mode
MAKE_DUAL = "_make_dual"  # by name: some versions wrap it
VMAP_STEPS = {"_vmap_increment_nesting": 1, "_vmap_decrement_nesting": -1}
SET_SDPA_BACKENDS = "_sdpa_kernel"
_faking = ContextVar("faking", default=False)


def is_plain(value: object) -> bool:
    """Whether this stands for an ordinary dense tensor: no subclass, and no wrapper of `torch.func`."""
    return (
        type(value) is FakeTensor
        and value.layout == torch.strided
        and not torch._C._functorch.is_functorch_wrapped_tensor(value)
    )


def storage_id(tensor: torch.Tensor) -> int:
    return tensor.untyped_storage()._cdata


def was_written(tensor: torch.Tensor) -> bool:
    """Whether an in-place operator may have touched the tensor or a view of it."""
    return tensor.is_inference() or tensor._version > 0


def version(tensor: torch.Tensor) -> int:
    """How many edits PyTorch has counted, which for an inference tensor is none."""
    return 0 if tensor.is_inference() else tensor._version


def stored_tensor(node: fx.Node) -> torch.Tensor | None:
    """The real value of a graph input that outlives the call: of a module, a global or a closure. No parameter."""
    argument = node.meta.get("grapharg")
    if argument is None or argument.source is None or type(argument.example) is not torch.Tensor:
        return None
    root = argument.source
    while hasattr(root, "base"):
        root = root.base
    in_module = "NN_MODULE" in argument.source.guard_source.name
    outlives = type(root).__name__ == "GlobalSource" or getattr(root, "is_derefed_cell_contents", False)
    return argument.example if in_module or (outlives and not getattr(root, "is_input", False)) else None


def add_guard(node: fx.Node, holds: Callable[[Any], bool], complaint: str) -> None:
    """Makes Dynamo compile anew when the value of a graph input fails a test."""

    def attnrewrite_guard(builder: Any, guard: Any) -> None:
        builder.get_guard_manager(guard).add_lambda_guard(holds, [f"{complaint}: {guard.name}"], None)

    torch._dynamo.guards.install_guard(node.meta["grapharg"].source.make_guard(attnrewrite_guard))


def add_global_guard(holds: Callable[[], bool], complaint: str) -> None:
    def attnrewrite_guard(builder: Any, guard: Any) -> None:
        builder.guard_manager.root.add_lambda_guard(lambda _: holds(), [complaint], None)

    if torch._guards.TracingContext.try_get():
        torch._dynamo.guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(attnrewrite_guard))


def add_to_cache_key(text: str) -> None:
    """While Dynamo runs an operator's kernel. AOTAutograd's cache knows a graph by its code, which gets a line."""
    tracer = getattr(torch._dynamo.symbolic_convert.tls, "current_tx", None)
    if tracer and not tracer.export and not tracer.output.should_exit:
        tracer.output.create_node("call_function", operator.concat, ("attnrewrite ", text), {})


@torch.compiler.assume_constant_result
def may_break_graph() -> bool:
    """While Dynamo traces."""
    tracer = torch._dynamo.symbolic_convert.InstructionTranslator.current_tx()
    return not (tracer.one_graph or tracer.error_on_graph_break or tracer.export)


def eager_unless_inlined(fn: F) -> F:
    """If Dynamo cannot trace all of it within its caller, it compiles no part of it."""
    frames = torch._C._dynamo.eval_frame
    frames.set_code_exec_strategy(
        fn.__code__, frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.SKIP)
    )
    return fn


def narrows_sdpa(node: fx.Node) -> bool:
    """For a call that sets SDPA's backends: whether it leaves one out, or ranks them."""
    backends: Any = node.args[0]
    names = {x.args[0] for x in backends}
    return any(node.args[1:]) or not names >= {"MATH", "FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"}


def in_forward_ad() -> bool:
    return torch.autograd.forward_ad._current_level >= 0


def recompile_for_forward_ad() -> None:
    """Makes Dynamo compile anew when a call comes inside a `dual_level`, and this one did not, or the reverse."""
    if torch._guards.TracingContext.try_get():
        guards = torch._dynamo.guards
        guards.install_guard(torch._dynamo.source.GlobalStateSource().make_guard(guards.GuardBuilder.DUAL_LEVEL))


def in_func_transform() -> bool:
    return torch._C._are_functorch_transforms_active()


def autograd_kernel(op: Operator, backward: Callable[..., Any], save: Callable[..., None] | None) -> Callable[..., Any]:
    """The kernel that `torch.library.register_autograd` would register. It takes the dispatch keys first."""
    return torch._library.autograd.make_autograd_impl(op, torch._library.autograd.Info(backward, save))


def compiled_backward_nodes(outputs: Sequence[Any]) -> set[Any]:
    """AOTAutograd's nodes behind the outputs of a graph. It makes views of other outputs outside its node."""
    tracked = (x for x in outputs if isinstance(x, torch.Tensor) and x.requires_grad)
    nodes = {y.grad_fn for x in tracked for y in (x, x._base) if y is not None}
    return {node for node in nodes if type(node).__name__ == "CompiledFunctionBackward"}


@contextlib.contextmanager
def watching_saved_tensors(note: Callable[[torch.Tensor], None]) -> Iterator[None]:
    """Shows `note` each tensor that autograd saves, and keeps none. It also works under `faking`, which stops hooks."""
    was_tracing = torch._C._autograd._saved_tensors_hooks_set_tracing(False)
    try:
        with torch.autograd.graph.saved_tensors_hooks(note, lambda nothing: nothing):
            yield
    finally:
        torch._C._autograd._saved_tensors_hooks_set_tracing(was_tracing)


def argument_names(op: Operator) -> list[tuple[str, Any]]:
    """The name and default of each argument."""
    return [(a.name, a.default_value) for a in op._schema.arguments]


def written_arguments(op: Operator) -> list[str]:
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


@contextlib.contextmanager
def faking(example: torch.Tensor) -> Iterator[None]:
    """Computes on fake tensors of the example's own mode, which is not the mode that a backend is called in."""
    assert isinstance(example, FakeTensor)
    mode: FakeTensorMode = example.fake_mode
    fresh = mode.shape_env.ignore_fresh_unbacked_symbols() if mode.shape_env else contextlib.nullcontext()
    unhooked = torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing()  # such as a checkpoint's around us
    token = _faking.set(True)
    try:
        with torch._guards.tracing(None), mode, fresh, enable_python_dispatcher(), unhooked:
            yield
    finally:
        _faking.reset(token)


def trace(fn: Callable[..., Any], values: Sequence[Any]) -> fx.GraphModule:
    """Records the ATen operators that `fn` calls, above autograd and autocast."""
    return make_fx(fn, pre_dispatch=True)(*values)


def constant_scalar(tensor: torch.Tensor) -> Any:
    """The number in a tensor that was made from a literal; None for any other tensor."""
    real = tensor.constant if isinstance(tensor, FakeTensor) else tensor
    with _disable_current_modes():
        return real.item() if real is not None and real.dim() == 0 else None


def symbolic(value: Any) -> Any:
    """The sympy expression of a symbolic number."""
    return value.node.expr


def denotes(value: Any, expression: Any) -> bool:
    """Whether a symbolic integer is that expression, or was until a guard fixed it or equated it with another."""
    return isinstance(value, torch.SymInt) and expression in (value.node.expr, value.node._expr)


def hint(value: Any) -> Any:
    """What a symbolic number is in the call being compiled, or None if it depends on data. Adds no guard."""
    if not isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
        return value
    if value.node.hint is None and isinstance(value, torch.SymInt) and not free_unbacked_symbols(symbolic(value)):
        return int(symbolic(value).xreplace(value.node.shape_env.backed_var_to_val))  # data no longer decides it
    return value.node.hint


def guard(condition: Any) -> bool:
    """Whether it holds for every call of this graph. Dynamo gets a guard for that, but an export can take none."""
    return statically_known_true(condition) if torch.compiler.is_exporting() else guard_or_false(condition)


def settle(size: Any, known: Any) -> None:
    """Makes a size that depended on data equal another from now on."""
    if hint(size) is None:
        env, symbol, value = size.node.shape_env, symbolic(size), sympy.sympify(known)
        env.var_to_range[symbol] = env.bound_sympy(value)  # or it declines a value that it cannot bound
        env.size_like.discard(symbol)
        env._set_replacement(symbol, value, "attnrewrite")


def is_static(value: Any) -> bool:
    return not isinstance(value, torch.SymInt | torch.SymFloat) or not symbolic(value).free_symbols


def is_natural(owner: torch.SymInt, part: Any) -> bool:
    """Whether a sympy part of a symbolic integer is known never to be negative, as a length is."""
    return bool(owner.node.shape_env.bound_sympy(part).lower >= 0)


def stays_within(owner: torch.SymInt, part: Any, limit: int) -> bool:
    """Whether a sympy part of a symbolic integer is known to lie within the limit. It may add a guard."""
    env = owner.node.shape_env
    if -limit <= (known := env.bound_sympy(part)).lower and known.upper <= limit:
        return True
    return not free_unbacked_symbols(part) and all(env.evaluate_expr(x) for x in (part <= limit, part >= -limit))


@cache
@isolated
def _initial_dispatch_keys() -> tuple[Any, Any]:
    return torch._C._dispatch_tls_local_include_set(), torch._C._dispatch_tls_local_exclude_set()


@contextlib.contextmanager
def like_user_code() -> Iterator[None]:
    """Inside an operator's kernel: dispatches as a new thread would, with autograd and without autocast or modes."""
    modes = [_pop_mode() for _ in range(torch._C._len_torch_dispatch_stack())]  # pre-dispatch ones may be another's
    try:
        with torch._C._ForceDispatchKeyGuard(*_initial_dispatch_keys()):
            yield
    finally:
        for mode in reversed(modes):
            _push_mode(mode)


@contextlib.contextmanager
def in_this_thread(mode: TorchDispatchMode) -> Iterator[None]:
    """`with mode` also sets flags of the process, which stop Dynamo and which overlapping threads leave set."""
    _push_mode(mode)
    try:
        yield
    finally:
        _pop_mode()


def is_faking() -> bool:
    return _faking.get()


PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)


def is_traced(x: torch.Tensor) -> bool:
    """`torch.compiler.is_compiling()` also holds while another thread compiles."""
    return torch.compiler.is_dynamo_compiling() or (torch.compiler.is_compiling() and type(x) not in PLAIN_TENSORS)


def launch_state() -> tuple[Any, ...]:
    """What a launch depends on beside its arguments. The public way to the stream takes longer than a launch."""
    if not torch.cuda.is_initialized():
        return ()
    gpu = torch._C._cuda_getDevice()
    return gpu, torch._C._cuda_getCurrentRawStream(gpu), torch.backends.cuda.matmul.fp32_precision


def triton_cache_folder(gpu: int) -> str:
    """Inductor moves Triton's cache there for the whole process, but only in one that compiles a kernel of its own."""
    from torch._inductor.runtime.cache_dir_utils import triton_cache_dir

    return triton_cache_dir(gpu)


def allocator(x: torch.Tensor) -> Callable[[], torch.Tensor]:
    """Makes empty tensors like this one, which is on the CPU or the current GPU, without the dispatcher."""
    guards: Any = torch._C._dynamo.guards
    allocate = guards._empty_strided_cuda if x.is_cuda else guards._empty_strided_cpu
    return partial(allocate, tuple(x.shape), x.stride(), x.dtype)


def is_capturing_graph() -> bool:
    return torch.cuda.is_initialized() and torch._C._cuda_isCurrentStreamCapturing()


def try_ahead_of_dispatch(op: Operator, shortcut: Callable[..., Any]) -> None:
    """Compiled code calls the shortcut first, unless the dispatcher has work to do. None from it means no result.

    This changes the operator's hash, so it must follow the definition at once.
    """
    dispatch, c = op._op, torch._C

    def call(*args: Any, **kwargs: Any) -> Any:
        busy = kwargs or c.is_grad_enabled() or c._len_torch_dispatch_stack() or c._len_torch_function_stack()
        busy = busy or c._are_functorch_transforms_active() or c._autograd._profiler_enabled()
        result = None if busy or in_forward_ad() else shortcut(*args)
        return dispatch(*args, **kwargs) if result is None else result

    op._op = call
