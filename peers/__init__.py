"""Processes and their sockets. The names below are the public Python API; docs/client.md explains them."""

from mesh.errors import MeshError, Refused, Unreachable
from mesh.ops import Op
from mesh.peers.client import AsyncClient, Client

__all__ = ["AsyncClient", "Client", "MeshError", "Op", "Refused", "Unreachable"]
