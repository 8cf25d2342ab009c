"""The fixed part of the kernels, in Triton.

These files are never imported. `build.py` runs them in one namespace together with the code generated for a spec,
whose names `generated.pyi` declares.
"""
