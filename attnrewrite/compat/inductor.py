"""Inductor's options, its entry point with our passes hooked in, and the code that it writes for our operators."""

from __future__ import annotations

import os
import sys
from collections.abc import Callable, Collection, Mapping
from typing import Any

import torch
from torch._inductor import config, list_mode_options
from torch._inductor.custom_graph_pass import CustomGraphPass as CustomGraphPass

Hook = Callable[[Any], CustomGraphPass]  # makes our pass from what the user has set on the same hook


def option_names() -> list[str]:
    return list(config.get_config_copy())


def autotunes(mode: str | None, options: Mapping[str, Any]) -> bool:
    given = {name.replace("-", "_"): x for name, x in options.items()}
    return bool(given.get("max_autotune", config.max_autotune or str(mode).startswith("max-autotune")))


def picks_an_npu_backend() -> bool:
    """Whether the user has named one of torch_npu's code generators. It adds that setting to Inductor's."""
    settings = getattr(config, "npu_backend", None), os.environ.get("TORCHINDUCTOR_NPU_BACKEND")
    return any(x not in (None, "", "default") for x in settings)


def free_cuda_graphs() -> None:
    """As `torch.compiler.reset()` does for Inductor's own backend."""
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


def inductor_with_hooks(mode: str | None, options: Mapping[str, Any], before: Hook, after: Hook) -> Callable[..., Any]:
    """Inductor as a backend. The hooks run before and after its patterns for the joint forward and backward graph."""
    hooks = {"joint_custom_pre_pass": before, "joint_custom_post_pass": after}
    wrapper = torch._TorchCompileInductorWrapper(None, {**(list_mode_options(mode) if mode else {}), **options}, None)
    wrapper.config.update({name: hook(options.get(name, getattr(config, name))) for name, hook in hooks.items()})
    return wrapper


def call_in_place_of(operator: Any, import_line: str, function: str) -> None:
    """Makes Inductor's Python code call `function` wherever it would call the operator, with the same arguments."""
    from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
    from torch._inductor.virtualized import V

    def write_call(node: Any, writeline: Any) -> None:
        V.graph.wrapper_code.add_import_once(import_line)
        node.python_kernel_name = function
        V.graph.wrapper_code.generate_fallback_kernel(node)

    CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{operator}"] = CustomCodegen(python=write_call)


def generate_as_copy(operator: Any, applies: Callable[[torch.Tensor], bool]) -> None:
    """For the results that it `applies` to, Inductor writes the copy itself, after the passes that drop a `clone`."""
    from torch._inductor import lowering
    from torch._inductor.virtualized import V

    def lower(x: Any) -> Any:
        return (lowering.clone if applies(V.graph.current_node.meta["val"]) else call_operator)(x)

    call_operator = lowering.fallback_handler(operator, add_to_fallback_set=False)
    lowering.add_layout_constraint(operator, lowering.constrain_to_fake_tensors)
    lowering.register_lowering(operator, type_promotion_kind=None)(lower)


def drop_from_list(node: torch.fx.Node, place: int, unwanted: Collection[torch.fx.Node]) -> None:
    """Shortens a list among a call's arguments, and Inductor's record of the strides that the call was traced with."""
    items: Any = node.args[place]
    stay = [n for n, x in enumerate(items) if x not in unwanted]
    node.update_arg(place, [items[n] for n in stay])
    if traced := node.meta.get("eager_input_vals"):
        args, kwargs = traced
        node.meta["eager_input_vals"] = (*args[:place], [args[place][n] for n in stay], *args[place + 1 :]), kwargs
