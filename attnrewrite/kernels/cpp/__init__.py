"""Our kernel for the CPU: a fixed core in C++, and a small library that is generated for each spec."""

from .provider import Cpp

__all__ = ["Cpp"]
