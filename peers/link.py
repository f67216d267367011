"""Move frames over ZeroMQ.

A daemon binds one ROUTER and dials each other rank with a DEALER. It sends to its peers through the
ROUTER, and hears each on that rank's DEALER. So whatever arrives as rank k's came from the process at
rank k's address: a stray peer cannot speak for it, and nothing queued for a dead process reaches its heir.
"""

import ctypes
import logging
import os
import sys
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import zmq

from mesh.errors import BadValue, MeshError
from mesh.limits import CHUNK_BYTES, MAX_REQUEST_BYTES
from mesh.peers.addresses import bindable, needs_ipv6
from mesh.peers.keys import Keys, Role
from mesh.wire import Frame

# A request a little over the limit is answered with an error. Past this, ZeroMQ hangs up unread.
_HARD_REQUEST_BYTES = 2 * MAX_REQUEST_BYTES
_QUEUED_REQUESTS = 8
_QUEUED_FRAMES = 256
_FRAMES_A_TURN = 64
LARGE_FRAME_BYTES = 1 << 16
# A round often ends within this, and polling it out is far quicker than sleeping.
_SPIN_S, _LARGE_SPIN_S = 300e-6, 2e-3

# pyzmq's wrappers and enums cost more than these calls do.
_backend: Any = zmq.backend.Socket
_get, _send, _recv = _backend.get, _backend.send, _backend.recv
_EVENTS, _POLLIN, _NOBLOCK = zmq.EVENTS, int(zmq.POLLIN), int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE) | _NOBLOCK
_HANDSHAKE_EVENTS = (
    zmq.EVENT_HANDSHAKE_SUCCEEDED
    | zmq.EVENT_HANDSHAKE_FAILED_AUTH
    | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
    | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
)


@dataclass(frozen=True)
class Call:
    """Something that arrived at our own address."""

    route: bytes
    role: Role
    frame: bytes


@dataclass
class _Line:
    """How dialling one rank is going."""

    endpoint: str
    events: zmq.Socket[bytes]
    failures: int = 0
    tried_s: float = field(default_factory=time.monotonic)


def route_of(boot: int) -> bytes:
    return b"peer" + boot.to_bytes(8, "little")


def libzmq_addresses() -> list[int]:
    """Of zmq_send and zmq_recv, in the very library that pyzmq uses. Empty, if its build hides them."""
    try:
        library = ctypes.CDLL(sys.modules[_backend.__module__].__file__)
        return [
            ctypes.cast(call, ctypes.c_void_p).value or 0 for call in (library.zmq_send, library.zmq_recv)
        ]
    except (OSError, AttributeError):
        return []


class Link:
    """Only `calls` and `send` may be used from a second thread."""

    def __init__(self, bind: str, keys: Keys | None, insecure: bool, timeout_s: float) -> None:
        address, is_local = bindable(bind)
        if not (is_local or keys or insecure):
            raise BadValue(
                f"anyone who reaches {bind} could control this peer. Make keys with `mesh keygen DIR` and "
                "pass --keys DIR, or pass --insecure on a network that you trust"
            )
        self._keys, self._address = keys, address
        self._dead_after_ms = int(max(2 * timeout_s, 2) * 1000)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._roles = keys.allow_list() if keys else {}
        self._authenticator = self._authenticate() if keys else None
        self._router = self._socket(zmq.ROUTER, address)
        self._router.maxmsgsize, self._router.rcvhwm = _HARD_REQUEST_BYTES, _QUEUED_REQUESTS
        self._router.router_handover = True
        self.router_lock = threading.Lock()
        self._dealers: dict[int, zmq.Socket[bytes]] = {}
        self._lines: dict[int, _Line] = {}
        self._large = False
        #: The most bytes in a frame from another rank.
        self.frame_limit = 0
        self._poller = zmq.Poller()
        self._poller.register(self._router, zmq.POLLIN)
        try:
            if keys:
                keys.serve(self._router)
            self._router.bind(address)
        except (zmq.ZMQError, BadValue) as error:
            self._address = ""
            self.close()
            if isinstance(error, BadValue):
                raise
            hints: dict[int, str] = {
                zmq.EADDRINUSE: "; is this rank running already?",
                zmq.EADDRNOTAVAIL: "; see --bind",
            }
            cause = zmq.strerror(error.errno or 0) + hints.get(error.errno or 0, "")
            raise MeshError(f"cannot listen on {bind}: {cause}") from error

    def dial(self, endpoints: dict[int, str], boot: int, slot_bytes: int) -> None:
        self._large = slot_bytes >= LARGE_FRAME_BYTES
        self.frame_limit = max(slot_bytes, CHUNK_BYTES) + 4096
        for rank, endpoint in endpoints.items():
            dealer = self._dealers[rank] = self._socket(zmq.DEALER, endpoint)
            dealer.routing_id, dealer.immediate, dealer.reconnect_ivl = route_of(boot), True, 50
            dealer.maxmsgsize, dealer.rcvhwm = self.frame_limit, _QUEUED_FRAMES
            if self._keys:
                self._keys.dial(dealer)
            self._lines[rank] = _Line(endpoint, dealer.get_monitor_socket(_HANDSHAKE_EVENTS))
            try:
                dealer.connect(endpoint)
            except zmq.ZMQError as error:
                raise BadValue(f"cannot dial rank {rank} at {endpoint}: {error}") from error
            self._poller.register(dealer, zmq.POLLIN)

    def handle(self, rank: int | None) -> int:
        """libzmq's own, of the socket that hears a rank, or of the one that sends under `router_lock`."""
        return int((self._router if rank is None else self._dealers[rank]).underlying)

    def send(self, route: bytes, frame: Frame, payload: Frame | None = None) -> None:
        """Never blocks. A frame for somebody who is gone, or too far behind, is dropped."""
        with self.router_lock:
            _send(self._router, route, _MORE)
            if payload is None:
                _send(self._router, frame, _NOBLOCK, len(frame) < LARGE_FRAME_BYTES)
            else:
                _send(self._router, frame, _MORE)
                _send(self._router, payload, _NOBLOCK, False)

    def greet(self, rank: int, frame: Frame) -> bool:
        """Send to a rank's own address. Return False if nobody is connected there."""
        dealer, line = self._dealers[rank], self._lines[rank]
        while line.events.poll(0):
            event = int.from_bytes(line.events.recv_multipart()[0][:2], "little")
            line.failures = 0 if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else line.failures + 1
        try:
            dealer.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            # After a refused handshake or an oversized frame, ZeroMQ itself never dials again.
            if time.monotonic() - line.tried_s > self._dead_after_ms / 1000:
                line.tried_s = time.monotonic()
                dealer.disconnect(line.endpoint)
                dealer.connect(line.endpoint)
            return False
        line.tried_s = time.monotonic()
        return True

    def is_refused(self, rank: int) -> bool:
        """Whether handshakes with a rank's address keep failing. One alone may have met a dying process."""
        return self._lines[rank].failures > 1

    def calls(self) -> Iterator[Call]:
        for _ in range(_FRAMES_A_TURN):
            with self.router_lock:
                if not _get(self._router, _EVENTS) & _POLLIN:
                    return
                route, first, *extra = self._router.recv_multipart(copy=False)
            role = self._roles[str(first.get("User-Id"))] if self._keys else Role.PEER
            yield Call(route.bytes, role, b"" if extra else first.bytes)

    def receive(self, rank: int) -> tuple[Frame, Frame]:
        """The next frame of a rank that `spin` or `ready` named, and the payload that follows it, if any."""
        dealer = self._dealers[rank]
        if not self._large:
            return _recv(dealer, _NOBLOCK), b""
        frame = _recv(dealer, _NOBLOCK, False)
        return frame.buffer, _recv(dealer, _NOBLOCK, False).buffer if frame.more else b""

    def has_frame(self, rank: int) -> bool:
        return bool(_get(self._dealers[rank], _EVENTS) & _POLLIN)

    def spin(self, ranks: Sequence[int], now_s: float) -> int | None:
        """Poll briefly for a frame from one of `ranks`, and say whose came."""
        dealers, until_s = self._dealers, now_s + (_LARGE_SPIN_S if self._large else _SPIN_S)
        while True:
            for rank in ranks:
                if _get(dealers[rank], _EVENTS) & _POLLIN:
                    return rank
            if time.monotonic() > until_s:
                return None
            os.sched_yield()

    def ready(self, wait_s: float) -> tuple[bool, list[int]]:
        """Sleep until something arrives. Return whether a call has, and which ranks' frames."""
        with self.router_lock:
            sockets = dict(self._poller.poll(int(wait_s * 1000)))
        return self._router in sockets, [rank for rank, dealer in self._dealers.items() if dealer in sockets]

    def close(self) -> None:
        for rank, dealer in self._dealers.items():
            dealer.disable_monitor()
            self._lines[rank].events.close(0)
            dealer.close(0)
        # Long enough for a last reply and beacon to leave.
        self._router.close(200)
        if self._authenticator:
            self._authenticator.stop()
        self._context.term()
        if self._address.startswith("ipc://") and os.path.exists(self._address[6:]):
            os.unlink(self._address[6:])

    def _socket(self, kind: int, endpoint: str) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.linger, socket.sndhwm, socket.ipv6 = 0, _QUEUED_FRAMES, needs_ipv6(endpoint)
        # After a partition, a new connection is up long before TCP's back-off would revive the old one.
        socket.tcp_maxrt = socket.connect_timeout = self._dead_after_ms
        return socket

    def _authenticate(self) -> Any:
        from zmq.auth.thread import ThreadAuthenticator

        authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
        authenticator.start()
        authenticator.configure_curve_callback("lockstep-mesh", _AllowList(self._roles))
        return authenticator


@dataclass(frozen=True)
class _AllowList:
    roles: dict[str, Role]

    def callback(self, _domain: str, key: bytes) -> bool:
        return key.decode() in self.roles
