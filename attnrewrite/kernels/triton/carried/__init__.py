"""The forward pass as ordinary Triton launches in a traced graph, which an AOTInductor package carries with it."""
