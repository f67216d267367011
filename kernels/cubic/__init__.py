"""The kernels of the built-in program, which fits a cubic.

Imports: kernels.basic.
"""
