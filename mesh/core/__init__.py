"""One peer's whole protocol, as a state machine.

Imports: mesh.exchange.
"""
