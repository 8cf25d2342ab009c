"""Device code; see `triton/skeleton/`."""
