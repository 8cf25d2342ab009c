"""Shared by the providers that call other libraries' kernels: reading a spec in their terms, and running them."""
