"""What the arguments of an attention function usually mean in transformers, and whether they do in a given layer.

Each model has an eager function of its own, which defines its results. A few ignore an argument, or read a weight
that they were not passed.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Callable, Hashable
from functools import lru_cache
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from ...compat.trees import tree_leaves
from ...spec.isolation import isolated

Eager = Callable[..., tuple[Tensor, Tensor | None]]
QUERIES, KEYS = 3, 5  # of the trial
_verdicts: WeakKeyDictionary[nn.Module, dict[Hashable, bool]] = WeakKeyDictionary()


class Terms(NamedTuple):
    scale: float | None
    cap: float | None
    bias: Tensor | None
    sinks: Tensor | None  # one more column of scores


def terms_of(options: dict[str, Any]) -> Terms:
    each_head = options.get("s_aux")
    sinks = options.get("sinks") if each_head is None else each_head.reshape(1, -1, 1, 1)
    return Terms(options.get("scaling"), options.get("softcap"), options.get("position_bias"), sinks)


def usual_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, dropout: float = 0.0, **options: Any
) -> tuple[Tensor, Tensor]:
    scale, cap, bias, sinks = terms_of(options)
    k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
    scores = q @ k.mT * (q.size(-1) ** -0.5 if scale is None else scale)
    scores = scores if cap is None else (scores / cap).tanh() * cap
    for term in (bias, mask):
        scores = scores if term is None else scores + term
    scores = scores if sinks is None else torch.cat([scores, sinks.expand(*scores.shape[:3], 1)], -1)
    weights = scores.softmax(-1, dtype=torch.promote_types(scores.dtype, torch.float32))[..., : k.size(2)]
    weights = nn.functional.dropout(weights.to(v.dtype), dropout, module.training)
    return (weights @ v).transpose(1, 2).contiguous(), weights


def eager_function(module: nn.Module) -> Eager:
    """The function that the layer calls under `attn_implementation="eager"`, or the usual one if it names none."""
    home, name = _eager_name(module)
    return getattr(sys.modules[home], name)


@torch.compiler.assume_constant_result
def _eager_name(module: nn.Module) -> tuple[str, str]:
    return _named_in(type(module))  # type: ignore[arg-type]


@lru_cache(maxsize=1024)
def _named_in(layer: type) -> tuple[str, str]:
    methods = [inspect.unwrap(x) for base in layer.__mro__ for x in vars(base).values() if inspect.isfunction(x)]
    for method in filter(inspect.isfunction, methods):
        home = method.__globals__.get("__name__", "")
        for name in method.__code__.co_names:
            if "eager_attention" in name and callable(getattr(sys.modules.get(home), name, None)):
                return home, name
    return __name__, usual_attention.__name__


def is_usual(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, masked: bool, options: dict[str, Any]) -> bool:
    """Tries the layer's eager function against the usual one on a few random tokens, once for each kind of call."""
    given = tuple(name for name, x in options.items() if x is not None)
    kind = options.get("scaling"), options.get("softcap"), given, masked, q.size(1), k.size(1), q.size(3)
    verdicts = _verdicts.setdefault(module, {})
    if kind not in verdicts:
        verdicts[kind] = _agree(module, q, k, v, masked, options)
    return verdicts[kind]


class _Reads(torch.overrides.TorchFunctionMode):
    """Notes what is passed to the functions of torch."""

    def __init__(self) -> None:
        super().__init__()
        self.ids: set[int] = set()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.ids.update(map(id, tree_leaves((args, kwargs))))
        return function(*args, **kwargs or {})


@isolated
@torch.no_grad()
def _agree(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, masked: bool, options: dict[str, Any]) -> bool:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(1, *shape, generator=generator, dtype=torch.float32, device="cpu").to(q.device)

    eager, terms, heads = eager_function(module), terms_of(options), q.size(1)
    extras = {name for name in list(inspect.signature(eager).parameters)[5:] if options.get(name) is not None}
    if extras - {"scaling", "dropout", "softcap", "position_bias", "s_aux", "sinks"}:
        return False  # a few tokens would not show the effect of a window, for example
    stand_ins = {"position_bias": noise(heads, QUERIES, KEYS), "sinks": noise(heads, QUERIES, 1)}
    options = options | {name: x for name, x in stand_ins.items() if options.get(name) is not None} | {"dropout": 0.0}
    unit = q.size(3) ** -0.5 / (terms.scale or q.size(3) ** -0.5)  # queries of this size give scores near 1
    keys, values = noise(k.size(1), KEYS, k.size(3)), noise(v.size(1), KEYS, v.size(3))
    for size in (unit, unit * (terms.cap or 10)):
        mask = noise(1, QUERIES, KEYS) if masked else None
        inputs = module, size * noise(heads, QUERIES, q.size(3)), keys, values, mask
        want = usual_attention(*inputs, **options)[0]
        try:
            with _Reads() as reads:
                got = eager(*inputs, **options)[0]
        except (IndexError, RuntimeError, TypeError, ValueError):  # it depends on the real lengths or dtype
            return False
        if any(id(x) in reads.ids for x in (*module.parameters(), *module.buffers()) if x is not options.get("s_aux")):
            return False  # even if it has no effect yet, as with a gain that starts at 1
        if got.shape != want.shape or not torch.allclose(got.float(), want, rtol=2e-3, atol=2e-3):
            return False
    return True
