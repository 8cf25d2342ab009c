"""Builds the kernels of a whole graph side by side, which its first call would build one operator after another."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import Any

import torch

from ...runtime.calls import Inputs, parse_route
from ...spec.isolation import isolated
from .architectures import new_draft
from .choosing import Chooser
from .codegen.build import is_interpreted
from .launch import KernelDraft
from .provider import TRITON
from .skipping.tile_map import mapper_of
from .skipping.tiling import tiling_of

log = logging.getLogger("attnrewrite")


@isolated
def build_ahead(attentions: Sequence[Sequence[Any]], tile_maps: Sequence[Sequence[Any]], device: torch.device) -> None:
    """Takes the arguments of each operator, with meta tensors. It only fills caches, and raises nothing."""
    ours = [(route, given) for text, *given in attentions if (route := parse_route(text)).kernel == TRITON.key]
    if not ours or is_interpreted():
        return
    drafts: list[KernelDraft] = []
    try:
        for mask, _, *given in tile_maps:
            drafts.append(draft := new_draft(given, device, True))
            mapper_of(mask, device).describe(draft, *draft.arguments, new=draft.new_empty)
        for route, given in ours:
            if not tiling_of(route.spec).has_fixed_map:  # its map would be made now
                maker = (TRITON.backward_maker if given[len(Inputs._fields) :] else TRITON.forward_maker)(route)
                drafts.append(draft := new_draft(given, device, True))
                maker.describe(Chooser(maker, draft, {}), *draft.arguments)
        if drafts:
            drafts[0].build(*drafts[1:])
    except Exception as error:
        log.debug("kernels cannot be built ahead: %r", error)
