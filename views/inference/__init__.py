"""Use a trained model: predict, evaluate, sample and generate.

Imports: views.model, kernels.decode, kernels.devices.
"""
