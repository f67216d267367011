"""Keep little in flight on a slow link nearby, so that the connections that share it end a round together.

Left alone, each fills the link's queue, they get unequal parts of it, and the round waits for the last.
"""

import socket
import struct
from collections.abc import Mapping
from typing import NamedTuple

#: Of Linux's struct tcp_info: bytes_acked, min_rtt, busy_time and rwnd_limited.
TCP_INFO = struct.Struct("=120xQ20xI16xQQ")
# A connection is judged once it has sent so much since it last was.
_BULK_BYTES = 1 << 20
# A quicker link, or a more distant peer, needs the large buffers that Linux would give.
_SLOW_BYTES_PER_S, _NEAR_US = 125e6, 1000
# All buffers together hold this much of the link's time, which Linux doubles.
_IN_FLIGHT_S, _LEAST_BYTES = 0.003, 24 << 10


class Flow(NamedTuple):
    """A connection's counts so far."""

    sent_bytes: int = 0
    round_trip_us: int = 0
    #: The time with something to send, and the part of it in which the receiver had no room.
    busy_us: int = 0
    refused_us: int = 0


def leads_elsewhere(connection: socket.socket) -> bool:
    return bool(connection.getpeername()[0] != connection.getsockname()[0])


class Pacer:
    def __init__(self) -> None:
        self._judged: dict[int, Flow] = {}
        # Linux no longer sizes a buffer that has been set, so these stay ours.
        self._paced: set[int] = set()

    def buffers(self, flows: Mapping[int, Flow]) -> dict[int, int]:
        """The send buffers to set now. A key stands for one connection to another host."""
        self._judged = {key: self._judged.get(key, Flow()) for key in flows}
        self._paced &= flows.keys()
        gains = {key: Flow(*map(int.__sub__, flow, self._judged[key])) for key, flow in flows.items()}
        if max((gain.sent_bytes for gain in gains.values()), default=0) < _BULK_BYTES:
            return {}
        bulk = {key: gain for key, gain in gains.items() if gain.sent_bytes >= _BULK_BYTES // 4}
        self._judged = dict(flows)
        rate = sum(1e6 * gain.sent_bytes / max(1, gain.busy_us - gain.refused_us) for gain in bulk.values())
        if len(bulk) > 1 and rate < _SLOW_BYTES_PER_S:
            self._paced |= {key for key in bulk if flows[key].round_trip_us < _NEAR_US}
        size = min(max(_LEAST_BYTES, int(rate * _IN_FLIGHT_S / len(bulk))), 1 << 30)
        return dict.fromkeys(self._paced & bulk.keys(), size)
