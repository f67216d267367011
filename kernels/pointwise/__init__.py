"""Formulas of up to six elements, over tensors of any strides. Each is written once, for both backends.

Imports: kernels.cpu.
"""
