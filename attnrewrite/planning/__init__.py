"""Chooses a kernel for a site or a call, under the user's options."""
