"""fbgemm's padding operators: the real ones if they are installed, and else stand-ins with the same schemas."""

import importlib.util

import torch


def _places(offsets, limit):
    at = torch.arange(limit, device=offsets.device)
    real = at < offsets.diff()[:, None]
    return real, (offsets[:-1, None] + at)[real]


def _padded_like(values, offsets, limits, fill=0.0):
    return values.new_full((offsets[0].size(0) - 1, limits[0], *values.shape[1:]), fill)


def _pad(values, offsets, limits, fill=0.0):
    padded, (real, rows) = _padded_like(values, offsets, limits, fill), _places(offsets[0], limits[0])
    padded[real] = values[rows]
    return padded


def _jagged_like(dense, offsets, total):
    return dense.new_empty((torch.library.get_ctx().new_dynamic_size() if total is None else total, *dense.shape[2:]))


def _unpad_values(dense, offsets, total):
    total = int(offsets[-1]) if total is None else total
    values, (real, rows) = dense.new_zeros((total, *dense.shape[2:])), _places(offsets, dense.size(1))
    values[rows] = dense[real]
    return values


def _save_pad(ctx, inputs, output):
    ctx.offsets, ctx.total = inputs[1], inputs[0].size(0)


def _save_unpad(ctx, inputs, output):
    ctx.offsets, ctx.limit = inputs[1], inputs[0].size(1)


def _define_stand_ins():
    library = torch.library.Library("fbgemm", "DEF")
    arguments = "Tensor values, Tensor[] offsets, SymInt[] max_lengths, float padding_value=0."
    library.define(f"jagged_to_padded_dense({arguments}) -> Tensor")
    library.define("dense_to_jagged(Tensor dense, Tensor[] x_offsets, SymInt? total_L=None) -> (Tensor, Tensor[])")
    library.define("unpad(Tensor dense, Tensor offsets, SymInt? total) -> Tensor")
    ops = torch.ops.fbgemm
    library.impl("jagged_to_padded_dense", _pad, "CompositeExplicitAutograd")
    library.impl("unpad", _unpad_values, "CompositeExplicitAutograd")
    library.impl(
        "dense_to_jagged",
        lambda x, offsets, total=None: (ops.unpad(x, offsets[0], total), offsets),
        "CompositeImplicitAutograd",
    )
    torch.library.register_fake("fbgemm::jagged_to_padded_dense", _padded_like, lib=library)
    torch.library.register_fake("fbgemm::unpad", _jagged_like, lib=library)
    torch.library.register_autograd(
        "fbgemm::jagged_to_padded_dense",
        lambda ctx, grad: (
            ops.unpad(grad, ctx.offsets[0], ctx.total),
            [None],
            *[None] * (len(ctx.needs_input_grad) - 2),
        ),
        setup_context=_save_pad,
        lib=library,
    )
    torch.library.register_autograd(
        "fbgemm::unpad",
        lambda ctx, grad: (ops.jagged_to_padded_dense(grad, [ctx.offsets], [ctx.limit]), None, None),
        setup_context=_save_unpad,
        lib=library,
    )
    return library


IS_REAL = bool(importlib.util.find_spec("fbgemm_gpu"))
LIBRARY = importlib.import_module("fbgemm_gpu") if IS_REAL else _define_stand_ins()
