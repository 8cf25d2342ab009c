"""Triton's interpreter patches its language anew for every call of a device function. Once a launch is enough."""


def patch_once_a_launch():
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
