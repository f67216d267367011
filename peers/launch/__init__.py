"""Start daemons, on this host or on Ray, and see a run to its end.

Imports: peers.store, peers.client, views.spec.
"""
