"""The CPU backend: compile kernels with Numba, and run them on a pool of threads. It knows no operation.

Imports: kernels.common.
"""
