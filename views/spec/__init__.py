"""Describe jobs and models, as they are read, compared and stored. It loads no Numba.

Imports: kernels.core.
"""
