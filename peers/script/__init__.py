"""`mesh.torch`: a user's script as a peer, alone or under a launcher, or as the reader of a stored run.

Imports: peers.node, peers.launch, views.pytorch.
"""
