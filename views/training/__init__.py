"""Train a model: its batches, its gradients and its update.

Imports: views.inference, views.carrier.
"""
