"""Where the first release's examples/denoiser.py finds `read_idx`. Users' copies of it keep working."""

from mesh.views.data.arrays import read_idx

__all__ = ["read_idx"]
