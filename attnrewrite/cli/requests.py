"""Reads the flags with which `explain` is told how to make and call a model."""

from __future__ import annotations

import ast
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from .failure import Failure

DTYPES = "float32", "float16", "bfloat16", "float64", "int64", "int32", "bool"


class Input(NamedTuple):
    name: str | None  # None for a positional one
    shape: tuple[int, ...]
    dtype: str | None = None


class Request(NamedTuple):
    inputs: list[Input]
    settings: dict[str, Any]
    device: str | None
    dtype: str | None

    @staticmethod
    def parse(inputs: Sequence[str], settings: Sequence[str], device: str | None, dtype: str | None) -> Request:
        request = Request(list(map(_input, inputs)), dict(map(_setting, settings)), device, dtype)
        names = [x.name for x in request.inputs if x.name]
        if twice := [name for name in names if names.count(name) > 1]:
            raise Failure(f"--input names {twice[0]} twice; give each input once")
        return request


def _input(text: str) -> Input:
    found = re.fullmatch(r"(?:([^\W\d]\w*)=)?([1-9][0-9]{0,17}(?:[x,][1-9][0-9]{0,17})*)(?::(\w+))?", text)
    if not found:
        raise Failure(f"--input {text} is not [NAME=]SHAPE[:DTYPE]; write it as 2x3x224x224 or input_ids=1x512:int64")
    name, shape, dtype = found.groups()
    if dtype and dtype not in DTYPES:
        raise Failure(f"--input {text} has an unknown dtype; choose from {', '.join(DTYPES)}")
    return Input(name, tuple(map(int, re.split("[x,]", shape))), dtype)


def _setting(text: str) -> tuple[str, Any]:
    """A value is a Python literal, or else text."""
    name, equals, value = text.partition("=")
    if not equals or not all(x.isidentifier() for x in name.split(".")):
        raise Failure(f"--arg {text} is not NAME=VALUE; write it as num_heads=8")
    try:
        return name, ast.literal_eval({"true": "True", "false": "False"}.get(value, value))
    except (MemoryError, RecursionError, SyntaxError, TypeError, ValueError):
        return name, value
