"""The fixed part of the kernels, in Triton.

`codegen/build.py` imports these files anew for each spec, together with two generated modules: `constants` and
`formulas`. Their stubs say what they hold.
"""
