"""Keep a replica of the training state trustworthy: audits, checkpoints and copies between peers.

Imports: mesh.control.
"""
