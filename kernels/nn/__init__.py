"""The kernels of layers, losses and optimisers.

Imports: kernels.basic, kernels.linalg.
"""
