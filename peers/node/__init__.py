"""One peer: the core with its sockets, its disk and its clients. A daemon or a caller drives it.

Imports: peers.client, peers.fused, peers.store, views.caller, views.programs.
"""
