"""Budget the process's file descriptors."""

import resource
from contextlib import suppress

from mesh.errors import MeshError

# ZeroMQ's threads, the state folder, a device's driver and a few clients.
_OWN = 64
# Two DEALERs, each with its connection and the two ends of its monitor; two connections from the rank; and
# its shared memory.
_EACH_RANK = 11
# ZeroMQ stops accepting when about 1000 connections wait in its monitor's queue. The rest is for files.
_FULL_RESERVE = 1100
_AMPLE = 4096


def raise_limit() -> int:
    """Raise the soft limit as far as is useful and allowed, and return it."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    # A sandbox may forbid it.
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, _AMPLE)), hard))
    return resource.getrlimit(resource.RLIMIT_NOFILE)[0]


def require_descriptors(peers: int) -> None:
    """Refuse to go on if a daemon of so many would run out, or would have to use its reserve."""
    limit, needed = raise_limit(), (_OWN + _EACH_RANK * (peers - 1)) * 3 // 2
    if limit < needed:
        raise MeshError(
            f"a peer in a group of {peers} needs {needed} file descriptors, but the hard limit is {limit}; "
            "raise `ulimit -n`"
        )


def first_reserved() -> int:
    """No connection may keep a descriptor from this one on. The kernel gives out the lowest free number."""
    limit = raise_limit()
    return limit - min(limit // 3, _FULL_RESERVE)
