"""Where the first release's examples/denoiser.py finds `uniform`. Users' copies of it keep working."""

from mesh.kernels.common.counter import uniform

__all__ = ["uniform"]
