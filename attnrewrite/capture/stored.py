"""The values of a model's stored tensors, for the option `frozen_masks`.

Whatever relies on one is guarded by its digest, so that another tensor in its place, or an edit that PyTorch
counts, compiles the graph anew.
"""

from __future__ import annotations

import ctypes
import hashlib

import torch
from torch import Tensor, fx
from torch.utils.weak import WeakIdKeyDictionary

from ..compat.dynamo import add_guard, stored_tensor
from ..compat.tensors import edit_count
from ..spec.isolation import isolated
from .calls import example
from .program import Program

_digests: WeakIdKeyDictionary = WeakIdKeyDictionary()  # tensor -> its state when hashed, and the digest


def value_of(program: Program, node: fx.Node) -> Tensor | None:
    """The real tensor, if it belongs to a module, is a global or lies in a closure, and the graph only reads it."""
    if not program.frozen_masks or program.needs_grad(node) or program.writers(node) or example(node).is_meta:
        return None
    return stored_tensor(node)


def rely_on(node: fx.Node, tensor: Tensor) -> str:
    expected = digest(tensor)
    add_guard(node, lambda x: isinstance(x, Tensor) and digest(x) == expected, "a frozen mask has changed")
    return expected


def digest(tensor: Tensor) -> str:
    state = edit_count(tensor), tensor.data_ptr(), tensor.shape, tensor.stride()
    known = _digests.get(tensor)
    if known is None or known[0] != state:
        known = _digests[tensor] = state, _hash(tensor)
    return known[1]


def distinct(tensor: Tensor) -> Tensor:
    """Without the repeats of a broadcast."""
    return tensor.detach()[tuple(slice(None if stride else 1) for stride in tensor.stride())]


@isolated
def _hash(tensor: Tensor) -> str:
    if tensor.is_cuda:
        torch.cuda.synchronize(tensor.device)
    data = distinct(tensor).cpu().contiguous()
    hasher = hashlib.sha256(repr((tensor.shape, data.shape, tensor.dtype)).encode())
    hasher.update((ctypes.c_char * data.nbytes).from_address(data.data_ptr()))
    return hasher.hexdigest()[:32]
