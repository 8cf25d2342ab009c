"""Generates the part of a kernel that depends on the spec."""
