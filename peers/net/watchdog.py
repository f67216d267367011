"""Hang up on connections to a ROUTER that would use up the process's memory or descriptors.

ZeroMQ limits each part of a message, but keeps any number of parts until the last one comes, and accepts
any number of connections. So a thread compares what the kernel has received on each connection with what
the ROUTER has delivered from it.
"""

import ctypes
import fcntl
import logging
import math
import os
import select
import socket
import struct
import sys
import termios
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from typing import Any

import zmq
from zmq.utils.monitor import parse_monitor_message

from mesh.peers.net.descriptors import first_reserved
from mesh.peers.net.pacer import TCP_INFO, Flow, Pacer, leads_elsewhere

_log = logging.getLogger("mesh")
_LOOK_INTERVAL_S = 0.02
# Each look takes the GIL from a round, so while little arrives, only an arrival or this much time brings one.
_QUIET_INTERVAL_S = 0.25
_COMPLAINT_INTERVAL_S = 10.0
# More than ZeroMQ and CURVE add to a part, and more than a handshake and ZeroMQ's read buffer.
_FRAMING_BYTES, _SLACK_BYTES = 64, 1 << 16
# Linux's option, and the place of tcpi_bytes_received in its struct tcp_info.
_SO_PEEK_OFF, _BYTES_RECEIVED = 42, slice(128, 136)
_PACE_INTERVAL_S = 0.5
_PEEK_START = 2**31 - 1
# A socket object would close a descriptor that is ZeroMQ's. PyDLL keeps the GIL, which is slow to get back.
_getsockopt = ctypes.PyDLL(None).getsockopt


@dataclass
class _Connection:
    #: Tells it from whatever gets its descriptor's number next.
    inode: int
    #: The kernel's count at the last look.
    count: int
    is_remote: bool
    #: Received, and not yet delivered.
    held_bytes: int = 0
    #: Since when ZeroMQ has held more than one request's worth.
    over_s: float = math.inf


class Watchdog:
    """Make it when the ROUTER has its limits, and before it binds."""

    def __init__(self, router: zmq.Socket[bytes], is_ipc: bool) -> None:
        self._router, self._is_ipc, self._first_reserved = router, is_ipc, first_reserved()
        self._request_bytes = int(router.maxmsgsize) + _SLACK_BYTES
        # Beside a full queue, ZeroMQ holds the message that it is reading.
        self._queue_bytes = (int(router.rcvhwm) + 1) * self._request_bytes
        #: The ROUTER's reader sets this to a time after which it found no message waiting.
        self.drained_s = -math.inf
        self._delivered: deque[tuple[int, int]] = deque()
        self._connections: dict[int, _Connection] = {}
        self._listener: Any = None
        self._complained_s = self._paced_s = -math.inf
        self._pacer = Pacer()
        self._events = router.context.socket(zmq.PAIR)
        # The shorter this queue, the fewer connections ZeroMQ accepts that we have not seen.
        self._events.rcvhwm, self._events.rcvtimeo = 1, int(_LOOK_INTERVAL_S * 1000)
        events = zmq.EVENT_LISTENING | zmq.EVENT_ACCEPTED | zmq.EVENT_DISCONNECTED | zmq.EVENT_MONITOR_STOPPED
        router.monitor("inproc://watchdog", events)
        self._events.connect("inproc://watchdog")
        # Opened now, so that we can hang up when no descriptor is free.
        self._blank = socket.socket(socket.AF_UNIX)
        self._grip = self._blank.dup()
        self._arrivals = select.epoll()
        self._thread = threading.Thread(target=self._watch, name="watchdog", daemon=True)
        self._thread.start()

    def credit(self, first: zmq.Frame, size: int, parts: int) -> None:
        """The ROUTER's reader must report each message that it takes, by its first part after the route."""
        # The protocols before ZeroMQ 4 give no source, so all that comes by them counts as one request.
        with suppress(zmq.ZMQError):
            self._delivered.append((first.get(zmq.SRCFD), size + _FRAMING_BYTES * parts))

    def close(self) -> None:
        self._router.disable_monitor()
        self._thread.join()
        self._events.close(0)
        self._arrivals.close()
        self._grip.close()
        self._blank.close()

    def _watch(self) -> None:
        due_s, is_quiet, alarm = 0.0, False, zmq.Poller()
        alarm.register(self._events, zmq.POLLIN)
        alarm.register(self._arrivals.fileno(), zmq.POLLIN)
        while True:
            if has_slept := is_quiet and time.monotonic() >= due_s:
                alarm.poll(int(_QUIET_INTERVAL_S * 1000))
                self._arrivals.poll(0)
            with suppress(zmq.Again):
                event = parse_monitor_message(self._events.recv_multipart(zmq.NOBLOCK if has_slept else 0))
                if event["event"] == zmq.EVENT_MONITOR_STOPPED:
                    return
                # The connection may be gone already.
                with suppress(OSError):
                    self._note(event["event"], event["value"])
            if time.monotonic() >= due_s:
                started_s = time.thread_time()
                is_quiet = self._look()
                self._pace()
                # Among thousands of connections, looks must leave time for all else.
                due_s = time.monotonic() + max(_LOOK_INTERVAL_S / 2, 20 * (time.thread_time() - started_s))

    def _note(self, event: int, descriptor: int) -> None:
        self._connections.pop(descriptor, None)
        if event == zmq.EVENT_DISCONNECTED:
            return
        with self._gripping(descriptor) as inode:
            if event == zmq.EVENT_LISTENING:
                self._listener = self._grip.getsockname()
            elif not self._is_ours(self._grip.getsockname()):
                return
            elif descriptor >= self._first_reserved:
                self._hang_up("too many are connected for this process's `ulimit -n`")
            else:
                is_remote = not self._is_ipc and leads_elsewhere(self._grip)
                self._connections[descriptor] = _Connection(inode, self._start_count(), is_remote)
                self._arrivals.register(descriptor, select.EPOLLIN | select.EPOLLET)

    def _look(self) -> bool:
        """Return whether no connection holds, or has just delivered, anything large."""
        # In this order, every delivery before the drain is credited, and every credited byte is counted.
        drained_s, credits = self.drained_s, dict[int, int]()
        for _ in range(len(self._delivered)):
            descriptor, size = self._delivered.popleft()
            credits[descriptor] = credits.get(descriptor, 0) + size
        for descriptor, connection in list(self._connections.items()):
            try:
                self._judge(descriptor, connection, credits.get(descriptor, 0), drained_s)
            except OSError:
                del self._connections[descriptor]
        held = (connection.held_bytes for connection in self._connections.values())
        return max([0, *held, *credits.values()]) <= _SLACK_BYTES

    def _pace(self) -> None:
        """Only this thread may touch the connections' descriptors."""
        if time.monotonic() < self._paced_s + _PACE_INTERVAL_S:
            return
        self._paced_s, flows, descriptors = time.monotonic(), {}, {}
        for descriptor, connection in self._connections.items():
            if connection.is_remote:
                with suppress(OSError):
                    info = _raw_option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, TCP_INFO.size)
                    flows[connection.inode] = Flow(*TCP_INFO.unpack(info))
                    descriptors[connection.inode] = descriptor
        for inode, size in self._pacer.buffers(flows).items():
            with suppress(OSError), self._gripping(descriptors[inode]) as gripped:
                if gripped == inode:
                    self._grip.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, size)

    def _judge(self, descriptor: int, connection: _Connection, credit: int, drained_s: float) -> None:
        count = self._count(descriptor)
        connection.held_bytes = max(0, connection.held_bytes + count - connection.count - credit)
        connection.count = count
        if credit:
            connection.over_s = math.inf
        if connection.held_bytes <= self._request_bytes and not (self._is_ipc and count > _PEEK_START // 2):
            return
        with self._gripping(descriptor) as inode:
            if inode != connection.inode:
                raise ConnectionAbortedError
            held_bytes = connection.held_bytes - self._unread_bytes()
            # Whole requests may wait in the queue. What is still there after a drain is a single one.
            if held_bytes > self._queue_bytes or drained_s > connection.over_s:
                self._hang_up(f"its request has over {self._request_bytes >> 20} MiB")
                del self._connections[descriptor]
            elif held_bytes > self._request_bytes:
                connection.over_s = min(connection.over_s, time.monotonic())
            else:
                connection.count = self._start_count() if self._is_ipc else count

    @contextmanager
    def _gripping(self, descriptor: int) -> Iterator[int]:
        """Make `_grip` a copy of a descriptor, and give its inode. Unlike a number, a copy stays the same."""
        os.dup2(descriptor, self._grip.fileno(), inheritable=False)
        try:
            yield os.fstat(self._grip.fileno()).st_ino
        finally:
            os.dup2(self._blank.fileno(), self._grip.fileno(), inheritable=False)

    def _is_ours(self, name: Any) -> bool:
        """Whether a socket with this local address came from the ROUTER's listener."""
        if isinstance(name, tuple) and not self._is_ipc and self._listener[0] in ("0.0.0.0", "::"):
            return len(name) == len(self._listener) and bool(name[1] == self._listener[1])
        return bool(name == self._listener)

    def _start_count(self) -> int:
        """Unix sockets count no bytes. But each read lowers the peek offset, which ZeroMQ does not use."""
        if not self._is_ipc:
            return self._count(self._grip.fileno())
        self._grip.setsockopt(socket.SOL_SOCKET, _SO_PEEK_OFF, _PEEK_START)
        return 0

    def _count(self, descriptor: int) -> int:
        if self._is_ipc:
            return _PEEK_START - _option(descriptor, socket.SOL_SOCKET, _SO_PEEK_OFF, slice(0, 4))
        return _option(descriptor, socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_RECEIVED)

    def _unread_bytes(self) -> int:
        """What is counted, but still lies in the kernel."""
        if self._is_ipc:
            return 0
        return int.from_bytes(fcntl.ioctl(self._grip, termios.FIONREAD, bytes(4)), sys.byteorder)

    def _hang_up(self, cause: str) -> None:
        # Without a reset, a sender that never reads would wait a minute for its window to open.
        self._grip.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        self._grip.shutdown(socket.SHUT_RDWR)
        if time.monotonic() > self._complained_s + _COMPLAINT_INTERVAL_S:
            self._complained_s = time.monotonic()
            _log.warning("hung up on a client: %s", cause)


def _option(descriptor: int, level: int, name: int, field: slice) -> int:
    return int.from_bytes(_raw_option(descriptor, level, name, field.stop)[field], sys.byteorder)


def _raw_option(descriptor: int, level: int, name: int, length: int) -> bytes:
    value, size = ctypes.create_string_buffer(length), ctypes.c_uint(length)
    if _getsockopt(descriptor, level, name, value, ctypes.byref(size)):
        raise ConnectionAbortedError
    return value.raw
