"""Turn a forward pass into planned launches: the tape, its derivatives, fusion and buffers.

Imports: kernels.nn, kernels.fixed16, kernels.decode.
"""
