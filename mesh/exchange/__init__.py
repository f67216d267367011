"""Trade each step's gradients among peers, and bound the wait for them.

Imports: mesh.state.
"""
