"""Keep a DEALER dialling an address, whose host may be a name.

ZeroMQ would resolve a name on the one thread that carries all its connections, and try only one address.
So it is given numbers, which a thread of our own looks up afresh for each attempt.
"""

import selectors
import socket
import threading
import time
from contextlib import ExitStack, suppress

import zmq

from mesh.errors import Unreachable
from mesh.peers.net.addresses import Address, name_in, needs_ipv6, resolve

_LOOKUP_INTERVAL_S = 0.1
_PROBE_S = 2.0
_NEVER_MS = 1 << 29


class Dialer:
    """For the thread that has the socket, which must call `advance` while the connection is down."""

    def __init__(self, dealer: zmq.Socket[bytes], endpoint: str, interval_ms: int) -> None:
        name = name_in(endpoint)
        self._dealer, self._endpoint, self._is_named = dealer, endpoint, bool(name)
        #: What ZeroMQ is dialling. Empty while a name is being looked up.
        self.address = ""
        #: Why no address is known for the name, if so.
        self.problem = f"the name {name!r} has not resolved yet" if name else ""
        self._lookup: threading.Thread | None = None
        self._found, self._due_s = "", 0.0
        # By the time that ZeroMQ dialled again, a name's old address might be another rank's.
        dealer.reconnect_ivl = _NEVER_MS if self._is_named else interval_ms
        self.redial()

    def note(self, event: int) -> None:
        """Take an event of the socket's monitor, which must report CONNECT_RETRIED."""
        if self._is_named and event == zmq.EVENT_CONNECT_RETRIED:
            self.redial()

    def redial(self) -> None:
        if self.address:
            self._dealer.disconnect(self.address)
            self.address = ""
        if self._is_named:
            self.advance()
        else:
            self._connect(self._endpoint)

    def advance(self, wait_s: float = 0.0) -> None:
        """Dial what a look-up has found, or start the next one."""
        if self._lookup:
            self._lookup.join(wait_s)
            if self._lookup.is_alive():
                return
            self._lookup = None
            if self._found:
                self._connect(self._found)
        if not self.address and time.monotonic() >= self._due_s:
            self._found, self._due_s = "", time.monotonic() + _LOOKUP_INTERVAL_S
            # Nothing can interrupt a look-up, so it must not hold up the process's exit.
            self._lookup = threading.Thread(target=self._look_up, name="lookup", daemon=True)
            self._lookup.start()

    def _connect(self, address: str) -> None:
        self._dealer.ipv6 = needs_ipv6(address)
        self._dealer.connect(address)
        self.address = address

    def _look_up(self) -> None:
        try:
            addresses = resolve(self._endpoint)
        except Unreachable as error:
            self.problem = str(error)
        else:
            self.problem = ""
            self._found = addresses[0].endpoint if len(addresses) == 1 else _first_to_accept(addresses)


def _first_to_accept(addresses: list[Address]) -> str:
    """All are tried at once, as some may never answer. Empty if none accepts."""
    with ExitStack() as stack, selectors.PollSelector() as selector:
        probes: dict[socket.socket, Address] = {}
        for address in addresses:
            with suppress(OSError):
                probe = stack.enter_context(socket.socket(address.family))
                probe.setblocking(False)
                with suppress(BlockingIOError):
                    probe.connect(address.where)
                selector.register(probe, selectors.EVENT_WRITE)
                probes[probe] = address
        while selector.get_map() and (ready := {key.fileobj for key, _ in selector.select(_PROBE_S)}):
            for probe in filter(ready.__contains__, probes):
                if not probe.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR):
                    return probes[probe].endpoint
                selector.unregister(probe)
    return ""
