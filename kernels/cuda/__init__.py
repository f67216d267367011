"""The CUDA backend: compile kernels with NVRTC, and run them as graphs. It knows no operation.

Imports: kernels.core.
"""
