"""Helpers that kernels inline on both backends. None is a kernel itself.

Imports: kernels.core.
"""
