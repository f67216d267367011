"""Exact mode: PyTorch's operators, with the same bits on every device. docs/exact.md explains it."""
