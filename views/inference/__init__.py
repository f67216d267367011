"""Use a trained model: predict, evaluate, sample and generate.

Imports: views.model, views.cubic, kernels.decode, kernels.devices.
"""
