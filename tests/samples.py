"""Valid messages and checkpoints, and what must hold when any bytes are read as one."""

import hashlib

from mesh import wire
from mesh.errors import BadMessage, StorageError
from mesh.log import Entry
from mesh.messages import (
    Alarm,
    Beacon,
    Chunk,
    Finding,
    Gate,
    Hello,
    Phase,
    Proposal,
    Rebuff,
    Reply,
    Request,
    Sums,
    WantState,
    WantSums,
)
from mesh.ops import Op
from mesh.peers import checkpoints
from mesh.replica import Snapshot

ENTRY = Entry(Op.SET_LR, 2**40, (5, 6), "request", 0x3A83126F)
MESSAGES = [
    Sums(2**33, 9, 1, (2, 5), True, bytes(range(32)), bytes(40)),
    Beacon(
        *(1, 5, Phase.RUNNING, 7, 8, True, 0, 0, 3, 2, 4, (ENTRY,), 3, 1, (Proposal(0, 1, ENTRY),)),
        *(Gate(1, 2, 1, 64), None, b"", Alarm(), Finding(3, False), True, "trouble"),
    ),
    WantSums(3),
    WantState(bytes(32), 10),
    Chunk(1, 2, 3, bytes(32), 0, b"state"),
    Hello(1, 2, 3, 0.5, False, {"job": "the cubic"}),
    Rebuff("no"),
    Request("id", "init", {"steps": 5}),
    Reply("id", {"step": 1}),
]
_STATE = (77).to_bytes(8, "little") + bytes(range(200))
SNAPSHOT = Snapshot(77, 5, _STATE, hashlib.sha256(_STATE).digest(), True)
CHECKPOINT = checkpoints.encode_head(SNAPSHOT) + _STATE


def check_frame(frame):
    try:
        message = wire.decode(frame)
    except BadMessage:
        return
    if not isinstance(message, Request | Reply):
        assert wire.decode(wire.encode(message)) == message


def check_checkpoint(raw):
    """Also with the header's checksum mended, which no fuzzer would get past."""
    for candidate in (raw, raw[:72] + hashlib.sha256(raw[:72]).digest() + raw[104:]):
        try:
            snapshot = checkpoints.decode(candidate)
        except StorageError:
            continue
        assert hashlib.sha256(candidate[104:]).digest() == snapshot.digest


TARGETS = {
    "wire": (check_frame, [bytes(wire.encode(message)) for message in MESSAGES]),
    "checkpoint": (check_checkpoint, [CHECKPOINT]),
}
