"""Take many rounds in one compiled loop, for a program that offers one.

Imports: peers.net, mesh.core, views.spec, kernels.cpu.
"""
