"""Formulas of up to six elements, over tensors of any strides. Each is written once, for both backends.

Adam's step is here too, as one kernel with the bits of such formulas.

Imports: kernels.cpu.
"""
