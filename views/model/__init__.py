"""A job's layers as one model, with its loss and its data on a backend.

Imports: views.layers, views.data.
"""
