"""Start daemons, on this host, on Ray or as a cluster's tasks, and see a run to its end.

Imports: peers.store, peers.client, views.spec.
"""
