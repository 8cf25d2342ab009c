"""Spares Triton's interpreter work that has no effect on a result."""

import dataclasses


def skip_unused_overflow_conditions():
    """It computes one for each integer operation, in over a third of its time, but asserts it only in debug mode."""
    from triton.runtime.interpreter import interpreter_builder as builder

    builder.options = dataclasses.replace(builder.options, sanitize_overflow=builder.options.debug)


def patch_once_a_launch():
    """It patches its language anew for every call of a device function."""
    from triton.runtime import interpreter

    patch, launch, scopes = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(fn):
        if (module := id(fn.__globals__)) not in scopes:
            scopes[module] = patch(fn)
        return scopes[module]

    def launch_afresh(*args, **kwargs):
        scopes.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
