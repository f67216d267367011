"""Move frames over ZeroMQ.

A daemon binds one ROUTER and dials each other rank with two DEALERs. It sends to its peers through the
ROUTER, and hears each on that rank's DEALERs. So whatever arrives as rank k's came from the process at
rank k's address: a stray peer cannot speak for it, and nothing queued for a dead process reaches its heir.

One of the two connections carries gradients and states, and the other heartbeats. So no heartbeat queues
behind a large frame, and heartbeats can be read while a long step leaves the gradients where they are.
"""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import zmq

from mesh.errors import BadValue, MeshError
from mesh.limits import CHUNK_BYTES, MAX_REQUEST_BYTES
from mesh.peers.net.addresses import bindable, is_elsewhere, name_in, needs_ipv6
from mesh.peers.net.descriptors import require_descriptors
from mesh.peers.net.dialer import Dialer
from mesh.peers.net.keys import ZAP_DOMAIN, Keys, Role
from mesh.peers.net.watchdog import Watchdog
from mesh.wire import Frame

_log = logging.getLogger("mesh")
# A request a little over the limit is answered with an error. Past this, we hang up.
_HARD_REQUEST_BYTES = 2 * MAX_REQUEST_BYTES
_QUEUED_REQUESTS = 8
_QUEUED_FRAMES = 256
LARGE_FRAME_BYTES = 1 << 16
_TRACKED_BYTES = 1 << 20
# A round often ends within this, and polling it out is far quicker than sleeping.
_SPIN_S, _LARGE_SPIN_S = 300e-6, 2e-3

# pyzmq's wrappers and enums cost more than these calls do.
_backend: Any = zmq.backend.Socket
_get, _send, _recv = _backend.get, _backend.send, _backend.recv
_EVENTS, _POLLIN, _NOBLOCK = zmq.EVENTS, int(zmq.POLLIN), int(zmq.NOBLOCK)
_MORE = int(zmq.SNDMORE) | _NOBLOCK
# libzmq's ZMQ_ZERO_COPY_RECV, an option of the context that pyzmq does not name.
_ZERO_COPY_RECV: Any = 10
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
    """One connection to a rank, and how dialling it is going."""

    dealer: zmq.Socket[bytes]
    events: zmq.Socket[bytes]
    dialer: Dialer
    failures: int = 0
    tried_s: float = field(default_factory=time.monotonic)


class Routes(NamedTuple):
    """The names under which one process's two connections reach our ROUTER."""

    control: bytes
    data: bytes


def routes_of(boot: int) -> Routes:
    return Routes(*(kind + boot.to_bytes(8, "little") for kind in (b"peer", b"data")))


class Link:
    """For one thread at a time."""

    def __init__(
        self, bind: str, keys: Keys | None, insecure: bool, timeout_s: float, peers: int = 1
    ) -> None:
        require_descriptors(peers)
        address, is_local = bindable(bind)
        if not (is_local or keys or insecure):
            raise BadValue(
                f"anyone who reaches {bind} could control this peer. Make keys with `mesh keygen DIR` and "
                "pass --keys DIR, or pass --insecure on a network that you trust"
            )
        self._keys = keys
        #: What is bound, with a name resolved.
        self.address = address
        self._may_be_cut_off = is_local and address.startswith("tcp://")
        self._dead_after_ms = int(max(2 * timeout_s, 2) * 1000)
        self._context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
        self._roles = keys.allow_list() if keys else {}
        self._authenticator = self._authenticate() if keys else None
        # Uncopied, a part of a few bytes would keep a whole read buffer, unseen by the watchdog.
        self._context.set(_ZERO_COPY_RECV, False)
        self._router = self._socket(zmq.ROUTER)
        self._context.set(_ZERO_COPY_RECV, True)
        self._router.maxmsgsize, self._router.rcvhwm = _HARD_REQUEST_BYTES, _QUEUED_REQUESTS
        self._router.router_handover, self._router.ipv6 = True, needs_ipv6(address)
        self._watchdog = Watchdog(self._router, address.startswith("ipc://"))
        self._control: dict[int, _Line] = {}
        self._data: dict[int, _Line] = {}
        #: For each route, the large frames that ZeroMQ still holds, by header, and when each was queued.
        self._unsent: dict[bytes, dict[Frame, tuple[zmq.MessageTracker, float]]] = {}
        self._large = False
        #: The most bytes in a frame from another rank.
        self.frame_limit = 0
        self._poller, self._takes_calls = zmq.Poller(), False
        try:
            if keys:
                keys.serve(self._router)
            self._router.bind(address)
        except (zmq.ZMQError, BadValue) as error:
            self.address = ""
            self.close()
            if isinstance(error, BadValue):
                raise
            hints: dict[int, str] = {
                zmq.EADDRINUSE: "; is this rank running already?",
                zmq.EADDRNOTAVAIL: "; see --bind",
            }
            cause = zmq.strerror(error.errno or 0) + hints.get(error.errno or 0, "")
            raise MeshError(f"cannot listen on {bind}: {cause}") from error

    def expect(self, slot_bytes: int) -> None:
        """Before any rank is dialled."""
        self._large = slot_bytes >= LARGE_FRAME_BYTES
        self.frame_limit = max(slot_bytes, CHUNK_BYTES) + 4096

    def dial(self, rank: int, endpoint: str, boot: int) -> None:
        require_descriptors(len(self._control) + 2)
        for lines, route in zip((self._control, self._data), routes_of(boot), strict=True):
            try:
                lines[rank] = self._line(endpoint, route)
            except zmq.ZMQError as error:
                self.hang_up(rank)
                cause = zmq.strerror(error.errno or 0)
                raise BadValue(f"cannot dial rank {rank} at {endpoint}: {cause}") from error
        self._warn_if_cut_off(rank, self._control[rank].dialer.address)

    def hang_up(self, rank: int) -> None:
        for lines in (self._control, self._data):
            if line := lines.pop(rank, None):
                self._poller.unregister(line.dealer)
                line.dealer.disable_monitor()
                line.events.close(0)
                line.dealer.close(0)

    def handle(self, rank: int | None) -> int:
        """libzmq's own, of the socket that hears a rank's gradients, or of the one that sends."""
        return int((self._router if rank is None else self._data[rank].dealer).underlying)

    def send(self, route: bytes, frame: Frame, payload: Frame | None = None) -> None:
        """Never blocks. A frame for somebody who is gone, or too far behind, is dropped."""
        if payload is None:
            _send(self._router, route, _MORE)
            _send(self._router, frame, _NOBLOCK, len(frame) < LARGE_FRAME_BYTES)
            return
        is_tracked = len(payload) >= _TRACKED_BYTES
        # On a slow link, copies of a frame that has not left yet would only delay it.
        if is_tracked and frame in self._still_unsent(route):
            return
        _send(self._router, route, _MORE)
        _send(self._router, frame, _MORE)
        tracker = _send(self._router, payload, _NOBLOCK, False, is_tracked)
        if is_tracked:
            self._unsent.setdefault(route, {})[frame] = tracker, time.monotonic()

    def sending_since(self, route: bytes) -> float | None:
        """When the oldest large frame was queued that has not left for a route yet."""
        return min((queued_s for _, queued_s in self._still_unsent(route).values()), default=None)

    def greet(self, rank: int, frame: Frame) -> bool:
        """Send to a rank's own address, on both connections. Return False if one of them is down."""
        return self._greet(rank, self._data[rank], frame) & self._greet(rank, self._control[rank], frame)

    def is_refused(self, rank: int) -> bool:
        """Whether handshakes with a rank's address keep failing. One alone may have met a dying process."""
        return self._control[rank].failures > 1

    def next_call(self) -> Call | None:
        now_s = time.monotonic()
        if not _get(self._router, _EVENTS) & _POLLIN:
            self._watchdog.drained_s = now_s
            return None
        route, first = _recv(self._router, _NOBLOCK, False), _recv(self._router, _NOBLOCK, False)
        size, parts, last = len(first), 1, first
        # One at a time, as a list of many small parts would be far larger than they are.
        while last.more:
            last = _recv(self._router, _NOBLOCK, False)
            size, parts = size + len(last), parts + 1
        self._watchdog.credit(first, size, parts)
        role = self._roles[str(first.get("User-Id"))] if self._keys else Role.PEER
        return Call(route.bytes, role, first.bytes if parts == 1 else b"")

    def control_frames(self, ranks: Iterable[int] | None = None) -> Iterator[tuple[int, Frame]]:
        """What has arrived on the control connections of some ranks, or of all."""
        for rank in self._control if ranks is None else ranks:
            dealer = self._control[rank].dealer
            for _ in range(_QUEUED_FRAMES):
                if not _get(dealer, _EVENTS) & _POLLIN:
                    break
                yield rank, _recv(dealer, _NOBLOCK)

    def receive(self, rank: int) -> tuple[Frame, Frame]:
        """The next frame on a rank's data connection, which must have one, and any payload after it."""
        dealer = self._data[rank].dealer
        if not self._large:
            return _recv(dealer, _NOBLOCK), b""
        frame = _recv(dealer, _NOBLOCK, False)
        return frame.buffer, _recv(dealer, _NOBLOCK, False).buffer if frame.more else b""

    def has_frame(self, rank: int) -> bool:
        return rank in self._data and bool(_get(self._data[rank].dealer, _EVENTS) & _POLLIN)

    def spin(self, ranks: Sequence[int], now_s: float) -> int | None:
        """Poll briefly for a frame on the data connection of one of `ranks`, and say whose came."""
        lines, until_s = self._data, now_s + (_LARGE_SPIN_S if self._large else _SPIN_S)
        while True:
            for rank in ranks:
                if rank in lines and _get(lines[rank].dealer, _EVENTS) & _POLLIN:
                    return rank
            if time.monotonic() > until_s:
                return None
            os.sched_yield()

    def ready(self, wait_s: float, takes_calls: bool) -> tuple[bool, list[int], list[int]]:
        """Sleep until something arrives. Return whether a call has, and whose control and data frames."""
        if takes_calls != self._takes_calls:
            self._takes_calls = takes_calls
            self._poller.register(self._router, _POLLIN * takes_calls)
        now_s = time.monotonic()
        sockets = dict(self._poller.poll(math.ceil(wait_s * 1000)))
        if takes_calls and self._router not in sockets:
            self._watchdog.drained_s = now_s
        if not sockets:
            return False, [], []
        control, data = (
            [rank for rank, line in lines.items() if line.dealer in sockets]
            for lines in (self._control, self._data)
        )
        return self._router in sockets, control, data

    def close(self) -> None:
        for rank in list(self._control):
            self.hang_up(rank)
        self._watchdog.close()
        # Long enough for a last reply and heartbeat to leave.
        self._router.close(200)
        if self._authenticator:
            self._authenticator.stop()
        # This also closes the sockets of a line that could be only half made.
        self._context.destroy()
        if self.address.startswith("ipc://") and os.path.exists(self.address[6:]):
            os.unlink(self.address[6:])

    def _still_unsent(self, route: bytes) -> dict[Frame, tuple[zmq.MessageTracker, float]]:
        frames = {frame: item for frame, item in self._unsent.pop(route, {}).items() if not item[0].done}
        if frames:
            self._unsent[route] = frames
        return frames

    def _line(self, endpoint: str, route: bytes) -> _Line:
        dealer = self._socket(zmq.DEALER)
        dealer.routing_id, dealer.immediate = route, True
        dealer.maxmsgsize, dealer.rcvhwm = self.frame_limit, _QUEUED_FRAMES
        if self._keys:
            self._keys.dial(dealer)
        # ZeroMQ retries a number by itself, and would fill the monitor's queue during a long step.
        retries = zmq.EVENT_CONNECT_RETRIED if name_in(endpoint) else 0
        events = dealer.get_monitor_socket(_HANDSHAKE_EVENTS | retries)
        line = _Line(dealer, events, Dialer(dealer, endpoint, 50))
        self._poller.register(dealer, zmq.POLLIN)
        return line

    def _greet(self, rank: int, line: _Line, frame: Frame) -> bool:
        while line.events.poll(0):
            event = int.from_bytes(line.events.recv_multipart()[0][:2], "little")
            line.dialer.note(event)
            if event & _HANDSHAKE_EVENTS:
                line.failures = 0 if event == zmq.EVENT_HANDSHAKE_SUCCEEDED else line.failures + 1
        if not line.dialer.address:
            line.tried_s = time.monotonic()
            line.dialer.advance()
            self._warn_if_cut_off(rank, line.dialer.address)
            return False
        try:
            line.dealer.send(frame, zmq.NOBLOCK)
        except zmq.Again:
            # After a refused handshake or an oversized frame, ZeroMQ itself never dials again.
            if time.monotonic() - line.tried_s > self._dead_after_ms / 1000:
                line.tried_s = time.monotonic()
                line.dialer.redial()
            return False
        line.tried_s = time.monotonic()
        return True

    def _warn_if_cut_off(self, rank: int, address: str) -> None:
        if self._may_be_cut_off and is_elsewhere(address):
            self._may_be_cut_off = False
            _log.warning(
                "rank %d is on another host, at %s, and cannot reach %s, where this peer listens. "
                "Pass --bind with an address that it can reach",
                *(rank, address, self.address),
            )

    def _socket(self, kind: int) -> zmq.Socket[bytes]:
        socket = self._context.socket(kind)
        socket.linger, socket.sndhwm = 0, _QUEUED_FRAMES
        # After a partition, a new connection is up long before TCP's back-off would revive the old one.
        socket.tcp_maxrt = socket.connect_timeout = self._dead_after_ms
        return socket

    def _authenticate(self) -> Any:
        from zmq.auth.thread import ThreadAuthenticator

        authenticator = ThreadAuthenticator(self._context, log=logging.getLogger("zmq.auth"))
        authenticator.start()
        authenticator.configure_curve_callback(ZAP_DOMAIN, _AllowList(self._roles))
        return authenticator


@dataclass(frozen=True)
class _AllowList:
    roles: dict[str, Role]

    def callback(self, _domain: str, key: bytes) -> bool:
        return key.decode() in self.roles
