"""Let NCCL connect processes that share a card, which must seem to it to be on different hosts."""

import errno
import os
import socket
from functools import cache
from itertools import count


@cache
def claim_card(uuid: str) -> int:
    """Return how many other processes came first on that card. Call it before NCCL's first use.

    Only those that are not the first get a host's name of their own, and so talk through the network. Peers
    with a card each keep NVLink. A name in Linux's abstract namespace lasts exactly as long as its process.
    """
    claim = socket.socket(socket.AF_UNIX)
    for turn in count():
        try:
            claim.bind(f"\0lockstep-mesh/{uuid}/{turn}")
            break
        except OSError as error:
            if error.errno != errno.EADDRINUSE:
                return 0
    # This also keeps the socket alive.
    os.register_at_fork(after_in_child=claim.close)
    if turn:
        os.environ.setdefault("NCCL_HOSTID", f"{socket.gethostname()}-{turn}")
    return turn
