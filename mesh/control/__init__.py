"""Agree with the other peers on the control log, through heartbeats. It never calls the program.

Imports: no other sub-package.
"""
