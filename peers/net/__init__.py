"""Move frames between processes, and know who is at the other end.

Imports: no other sub-package.
"""
