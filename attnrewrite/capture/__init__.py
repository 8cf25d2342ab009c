"""Turns the part of a Dynamo graph that a pattern looks at into pre-dispatch ATen."""

from .modes import Mode
from .program import Program

__all__ = ["Mode", "Program"]
