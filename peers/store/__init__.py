"""Keep a run on disk: checkpoints, the ledger, the loss log, and the folders that hold them.

Imports: mesh.core.
"""
