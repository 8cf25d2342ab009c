"""Each version's forward and backward kernel. We call them directly, as the public functions hide them in autograd."""

from __future__ import annotations

from collections.abc import Sequence
from types import ModuleType
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.backends import cuda

from ...runtime import packages
from ...runtime.provider import Refusal, Target
from ...spec import AttentionSpec, Operands
from ..adapters.bands import Window
from ..adapters.limits import replaced_flash
from .provider import FlashAttention, Settings

aten = torch.ops.aten
DATA_CENTRE_BLACKWELL = 10, 11  # major compute capabilities
WINDOW = "window_size_left", "window_size_right"


def _window(settings: Settings, unbounded: int | None = -1) -> dict[str, Any]:
    return {name: unbounded if n is None else n for name, n in zip(WINDOW, settings.window, strict=True)}


def _buffers(saved: Sequence[Tensor]) -> dict[str, Tensor]:
    return {name: torch.empty_like(x) for name, x in zip(("dq", "dk", "dv"), saved[1:], strict=False)}


def _overflows_shared_memory(dim: int, train: bool, target: Target) -> Refusal | None:
    if train and dim > 192 and target.capability not in (None, (8, 0), (9, 0), (10, 0)):
        return Refusal("on this GPU its backward pass takes head sizes of up to 192")
    return None


class Builtin(FlashAttention):
    variant, title, version = "flash", "PyTorch's copy of FlashAttention 2", 2
    features = frozenset({"dropout"})

    def refusal(self, spec: AttentionSpec, operands: Operands, train: bool, target: Target) -> Refusal | None:
        if not target.assumed and not (cuda.is_flash_attention_available() and cuda.flash_sdp_enabled()):
            return Refusal("this build of PyTorch lacks it, or it is switched off")
        if target.amd and spec.jagged:
            return Refusal("on AMD, the layout of its logsumexp for packed sequences depends on the release of PyTorch")
        return replaced_flash() or _overflows_shared_memory(self._dims(operands)[0], train, target)

    def aligns_top_left(self, target: Target) -> bool:
        return bool(target.amd)

    @staticmethod
    def _options(k: Tensor, settings: Settings) -> dict[str, Any]:
        """On AMD, some releases take -1 for a distance. So a window gets both sides there, and other masks neither."""
        if not settings.on_amd:
            return {"scale": settings.scale, **_window(settings)}
        is_window = settings.window != Window() and not settings.window.is_causal
        return {"scale": settings.scale, **_window(settings, k.size(1))} if is_window else {"scale": settings.scale}

    @staticmethod
    def _shared(q: Tensor, k: Tensor, settings: Settings) -> tuple[Any, ...]:
        lengths = tuple(settings.packed.values()) or (None, None, q.size(1), k.size(1))
        return *lengths, settings.dropout, settings.window.is_causal

    def run_forward(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Sequence[Tensor]:
        shared = self._shared(q, k, settings)
        return aten._flash_attention_forward(q, k, v, *shared, False, **self._options(k, settings))

    def run_backward(self, saved: Sequence[Tensor], state: Tensor, settings: Settings) -> Sequence[Tensor]:
        shared, words = self._shared(saved[1], saved[2], settings), state.view(torch.uint64)
        seeds = state.unbind() if settings.on_amd else (words, words.new_empty(()))
        return aten._flash_attention_backward(*saved, *shared, *seeds, **self._options(saved[2], settings))


class _Package(FlashAttention):
    module: str
    package: str
    calls: ClassVar[dict[str, tuple[str, ...]]]

    def load(self) -> ModuleType | Refusal:
        return packages.load(self.module, self.package, self.calls)

    def missing(self) -> Refusal | None:
        return found if isinstance(found := self.load(), Refusal) else None

    @property
    def interface(self) -> Any:
        return packages.require(self.load(), self.key)


class Version2(_Package):
    variant, title, version = "flash_attn_2", "FlashAttention 2", 2
    features = frozenset({"a cap", "ALiBi", "dropout"})
    amd_features = frozenset({"ALiBi"})  # it ignores a cap there
    module, package = "flash_attn.flash_attn_interface", "flash-attn 2.7 or later"
    calls: ClassVar = {f"_flash_attn{x}_{way}": WINDOW for x in ("", "_varlen") for way in ("forward", "backward")}

    def refusal(self, spec: AttentionSpec, operands: Operands, train: bool, target: Target) -> Refusal | None:
        if spec.dropout and (refusal := _overflows_shared_memory(self._dims(operands)[0], train, target)):
            return Refusal(f"with dropout, {refusal.reason}")
        if not (missing := self.missing()) and getattr(self.interface, "USE_TRITON_ROCM", False):
            return Refusal("its Triton back end for AMD can ignore windows, so it needs the Composable Kernel one")
        return missing

    def _run(self, way: str, settings: Settings, *tensors: Tensor, **more: Any) -> Any:
        options = {"softmax_scale": settings.scale, "causal": settings.window.is_causal, **_window(settings)}
        options |= {"dropout_p": settings.dropout, "softcap": settings.cap, "alibi_slopes": settings.slopes}
        function = getattr(self.interface, f"_flash_attn{'_varlen' if settings.packed else ''}_{way}")
        return function(*tensors, **settings.packed, **options, **more)

    def run_forward(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Sequence[Tensor]:
        out, lse, _, state = self._run("forward", settings, q, k, v, return_softmax=False)
        return out, lse, state

    def run_backward(self, saved: Sequence[Tensor], state: Tensor, settings: Settings) -> Sequence[Tensor]:
        grads, deterministic = list(_buffers(saved).values()), torch.are_deterministic_algorithms_enabled()
        self._run("backward", settings, *saved, *grads, deterministic=deterministic, rng_state=state)
        return grads


class Version3(_Package):
    variant, title, version = "flash_attn_3", "FlashAttention 3", 3
    features = frozenset({"a cap"})
    module, package = "flash_attn_interface", "flash-attn-3"
    calls: ClassVar = dict.fromkeys(("_flash_attn_forward", "_flash_attn_backward"), ("cu_seqlens_q", "softcap"))

    def refusal(self, spec: AttentionSpec, operands: Operands, train: bool, target: Target) -> Refusal | None:
        if not target.is_hopper:
            return Refusal("it needs a Hopper GPU")
        if train and target.deterministic and self._dims(operands)[0] > 192:
            return Refusal("its deterministic backward pass takes head sizes of up to 192")
        return self.missing()

    @staticmethod
    def _run(function: Any, settings: Settings, *tensors: Tensor, **more: Any) -> Any:
        """Up to the tag v2.8.3, the window is a pair, and the tensors that we do not pass have no default."""
        parameters, window = packages.parameters(function), _window(settings)
        required = (name for name, x in list(parameters.items())[len(tensors) :] if x.default is x.empty)
        options: dict[str, Any] = dict.fromkeys(required)
        options |= {"window_size": tuple(window.values())} if "window_size" in parameters else window
        options |= {"is_causal" if "is_causal" in parameters else "causal": settings.window.is_causal}
        options |= {"softmax_scale": settings.scale, "softcap": settings.cap, **settings.packed, **more}
        return function(*tensors, **options)

    def run_forward(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Sequence[Tensor]:
        return self._run(self.interface._flash_attn_forward, settings, q, k, v)

    def run_backward(self, saved: Sequence[Tensor], state: Tensor, settings: Settings) -> Sequence[Tensor]:
        grads, deterministic = _buffers(saved), torch.are_deterministic_algorithms_enabled()
        self._run(self.interface._flash_attn_backward, settings, *saved, **grads, deterministic=deterministic)
        return list(grads.values())


class Version4(_Package):
    variant, title, version = "flash_attn_4", "FlashAttention 4", 4
    features = frozenset({"a cap"})
    module, package = "flash_attn.cute.interface", "flash-attn-4"
    calls: ClassVar = {"_flash_attn_fwd": (*WINDOW, "return_lse"), "_flash_attn_bwd": (*WINDOW, "deterministic")}

    def refusal(self, spec: AttentionSpec, operands: Operands, train: bool, target: Target) -> Refusal | None:
        if target.major not in (9, *DATA_CENTRE_BLACKWELL, 12):
            return Refusal("it needs a Hopper or Blackwell GPU")
        dims = self._dims(operands)
        if target.is_hopper and train and dims[0] != dims[1] and operands.q.size(1) != operands.k.size(1):
            return Refusal("on Hopper it trains grouped heads only if keys and values have one head size")
        if target.major in DATA_CENTRE_BLACKWELL and 128 < dims[1] < 256:
            return Refusal("on this GPU it takes head sizes of up to 128, 192 with values of 128, or 256")
        if target.major == 12 and train and (dims[0] > 128 or target.deterministic):
            return Refusal("on this GPU its backward pass takes head sizes of up to 128, and is not deterministic")
        if train and (0,) < packages.version("quack-kernels") < (0, 6, 4):
            return Refusal("its backward pass can hang with quack-kernels before 0.6.4")
        return self.missing()

    @staticmethod
    def _options(settings: Settings) -> dict[str, Any]:
        options = {"softmax_scale": settings.scale, "causal": settings.window.is_causal, "softcap": settings.cap}
        return options | _window(settings, None) | settings.packed

    def run_forward(self, q: Tensor, k: Tensor, v: Tensor, settings: Settings) -> Sequence[Tensor]:
        return self.interface._flash_attn_fwd(q, k, v, return_lse=True, **self._options(settings))

    def run_backward(self, saved: Sequence[Tensor], state: Tensor, settings: Settings) -> Sequence[Tensor]:
        grad, q, k, v, out, lse = saved
        options = self._options(settings) | {"deterministic": torch.are_deterministic_algorithms_enabled()}
        return self.interface._flash_attn_bwd(q, k, v, out, grad, lse, **options)[:3]
