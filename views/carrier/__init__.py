"""All-reduce gradients from device to device by the fixed tree. It knows no model and no kind of device.

Imports: kernels.basic.
"""
