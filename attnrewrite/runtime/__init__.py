"""Runs a kernel: the provider interface, our operators, launch plans and fallback."""
