"""Choose the next token from a row of logits.

Imports: kernels.common.
"""
