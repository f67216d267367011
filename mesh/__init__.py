"""lockstep-mesh. This folder is the protocol; the public client is in `mesh.peers`."""

__version__ = "0.1.0"
