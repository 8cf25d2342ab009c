"""Ways to differentiate a function. Each gives a function of the same arguments, whose floats all take part."""

import torch
from torch.autograd import forward_ad
from torch.func import grad, jvp, vmap


def places_of_floats(args):
    return [n for n, x in enumerate(args) if torch.is_tensor(x) and x.is_floating_point()]


def of_floats(fn, args):
    """The function of its floats alone, and those."""
    places = places_of_floats(args)

    def call(*floats):
        given = list(args)
        for n, x in zip(places, floats, strict=True):
            given[n] = x
        return fn(*given)

    return call, tuple(args[n] for n in places)


def direction(x, phase=0.0):
    """The same numbers in every dtype."""
    return (torch.arange(x.numel(), device=x.device) * 0.7 + phase).sin().bfloat16().view(x.shape).to(x.dtype)


def directions(floats):
    return tuple(direction(x, n) for n, x in enumerate(floats))


def as_a_tuple(result):
    return tuple(result) if isinstance(result, tuple | list) else (result,)


def tangent(fn):
    def call(*args):
        f, floats = of_floats(fn, args)
        return jvp(f, floats, directions(floats))

    return call


def dual(fn):
    def call(*args):
        f, floats = of_floats(fn, args)
        with forward_ad.dual_level():
            outputs = as_a_tuple(f(*map(forward_ad.make_dual, floats, directions(floats))))
            return [x for output in outputs for x in forward_ad.unpack_dual(output) if x is not None]

    return call


def loss(fn):
    """Its gradient of the output depends on the inputs."""

    def call(*args):
        return sum((x * direction(x, 9) + x.square() / 4).sum() for x in as_a_tuple(fn(*args)))

    return call


def gradients(fn):
    def call(*args):
        f, floats = of_floats(fn, args)
        return grad(loss(f), tuple(range(len(floats))))(*floats)

    return call


def gradients_with_a_graph(fn):
    """By ordinary autograd, for arguments that need a gradient."""

    def call(*args):
        return torch.autograd.grad(loss(fn)(*args), of_floats(fn, args)[1], create_graph=True, materialize_grads=True)

    return call


def for_two_samples(fn, shared=()):
    """The arguments at the places `shared` are not mapped, and the others along their second axis if they have one."""

    def two(x, axis):
        return x if axis is None else torch.stack([x, x.flip(-1) if x.ndim else x], axis)

    def call(*args):
        axes = tuple(None if n in shared else min(x.ndim, 1) for n, x in enumerate(args))
        return vmap(fn, axes)(*map(two, args, axes))

    return call


def gradients_of_two_samples(fn):
    return for_two_samples(gradients(fn))
