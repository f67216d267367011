"""Read users' files into arrays. It loads no Numba.

Imports: views.spec.
"""
