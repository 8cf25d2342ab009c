"""Reads and writes `.pt2` files that may be damaged or come from anyone."""
