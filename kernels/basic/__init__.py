"""Kernels that know nothing of models: elementwise operations, reductions, and gathering a batch.

Imports: kernels.common.
"""
