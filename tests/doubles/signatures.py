"""Compares the doubles with the source of the real packages, which need not be importable.

    python -m tests.doubles.signatures flash_attn_4=flash_attn/cute/interface.py npu=registrations.py

For torch_npu, join `_meta_registrations.py` and `_fake_registrations.py` into one file.

Every call that a double accepts must then bind to the same parameters of the real function, with the same defaults.
"""

import ast
import inspect
import sys
from pathlib import Path

from tests.doubles import MODULES

REGISTERS = "impl(m, '", "torch.library.register_fake('"


def real_signatures(source):
    """By name, or by the operator that a decorator registers the function for."""
    found = {}
    for node in ast.parse(source).body:
        if isinstance(node, ast.FunctionDef):
            for argument in ast.walk(node.args):
                if isinstance(argument, ast.arg):
                    argument.annotation = None
            operators = [
                x.args[-1].value.removeprefix("npu::")
                for x in node.decorator_list
                if ast.unparse(x).startswith(REGISTERS)
            ]
            found |= dict.fromkeys(operators or [node.name], node.args)
    return found


def differences(double, real):
    positional = [x.arg for x in real.args]
    defaults = dict(zip(reversed(positional), reversed(real.defaults), strict=False))
    defaults |= {x.arg: default for x, default in zip(real.kwonlyargs, real.kw_defaults, strict=True) if default}
    ours = inspect.signature(double).parameters
    for n, (name, parameter) in enumerate(ours.items()):
        if name not in positional + [x.arg for x in real.kwonlyargs]:
            yield f"has no {name}"
        elif parameter.kind is not parameter.KEYWORD_ONLY and positional[n : n + 1] != [name]:
            yield f"has {name} in another place"
        elif parameter.default != (ast.literal_eval(defaults[name]) if name in defaults else parameter.empty):
            yield f"has another default for {name}"
    yield from (f"also needs {name}" for name in positional if name not in defaults and name not in ours)


def main(arguments):
    faults = []
    for kernel, path in (x.split("=") for x in arguments):
        real = real_signatures(Path(path).read_text())
        for name, double in inspect.getmembers(MODULES[kernel][1], inspect.isfunction):
            if name.startswith(("_flash_attn", "npu_")):
                found = list(differences(double, real[name])) if name in real else ["is missing"]
                print(f"{kernel} {name}: {', '.join(found) or 'agrees'}")
                faults += found
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
