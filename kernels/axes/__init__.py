"""Kernels along one or two axes of a dense tensor, which they see as (outer, length, inner).

Imports: kernels.common.
"""
