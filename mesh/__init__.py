"""lockstep-mesh. This folder is the pure contract; the public client is in `mesh.peers`."""

__version__ = "0.1.0"
