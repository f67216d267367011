"""`python -m mesh` is the `mesh` command."""

import runpy

runpy.run_module("mesh.peers.cli", run_name="__main__")
