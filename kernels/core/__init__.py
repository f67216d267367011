"""What every kernel and backend is written in: tensors, manifests, and the language of CPU kernels.

Imports: no other sub-package.
"""
