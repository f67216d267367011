"""The public functions on NumPy arrays: grad, jvp, vmap and tensor operations.

Imports: views.model, kernels.decode, kernels.devices.
"""
