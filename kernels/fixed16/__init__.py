"""Products in 16-bit fixed point, which integer tensor cores and CPUs both compute exactly.

Imports: kernels.linalg.
"""
