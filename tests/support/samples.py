"""Valid messages and checkpoints, and what must hold when any bytes are read as one."""

import hashlib

from mesh import wire
from mesh.errors import BadMessage, StorageError
from mesh.log import Entry
from mesh.messages import (
    Address,
    Alarm,
    Chunk,
    Connection,
    Finding,
    Gradients,
    Heartbeat,
    Hello,
    Linking,
    Move,
    Pace,
    PausePoint,
    Phase,
    Progress,
    Proposal,
    Rejection,
    Reply,
    Request,
    Standing,
    Total,
    WantGradients,
    WantState,
)
from mesh.ops import Op
from mesh.peers.store import checkpoints
from mesh.snapshot import InHand, Snapshot, StepRange

ENTRY = Entry(Op.SET_LR, 2**40, (5, 6), "request", 0x3A83126F, is_immediate=True)
MESSAGES = [
    Gradients(2**33, 9, 1, (2, 5), True, bytes(range(32)), bytes(40), 3, is_connected=True, layout=2**63 + 1),
    Total(2**33, 2**32, 9, 1, frozenset({0, 63}), bytes(range(40))),
    Heartbeat(
        sequence=1,
        identity=5,
        hears=True,
        retired=0,
        forked=0,
        restored=6,
        group=3,
        length=2,
        stored=1,
        tag=4,
        tail=(ENTRY, Entry(Op.ROSTER, 8, (5, 6, 0), joiner=2), Entry(Op.ROSTER, 9, (5, 6, 7), leaver=6)),
        tail_after=3,
        serial=1,
        writes=9,
        promises=(Proposal(0, 1, ENTRY),),
        has_request=True,
        gate=PausePoint(1, 2, 1, 64, (Move("task", 0),)),
        stop_at=None,
        trouble="trouble",
        progress=Progress(
            phase=Phase.RUNNING,
            step=7,
            frontier=8,
            tag=4,
            base_step=5,
            alarm=Alarm(1, 6, 1, 1),
            finding=Finding(3, False, (1,), True),
            unaudited=StepRange(2, 4),
            activity="updating",
            serial=14,
            connection=Connection(Linking.UP, b"ticket", (0, 2)),
        ),
        standing=Standing(True, True, Pace(0.5, 0.25, 0.125, True), 2, 7, True),
        hearing=5,
        is_admitted=True,
        addresses_tag=11,
        addresses=(Address(2, 1, "tcp://[::1]:7702"),),
    ),
    WantGradients(3, True),
    WantState(bytes(32), 10, 6, 99),
    Chunk(1, 2, 3, bytes(32), 0, b"state", StepRange(0, 1)),
    Hello(1, 2, 3, 0.5, False, {"job": "the cubic"}, 0, 3, "ipc:///tmp/mesh1", True, 4),
    Rejection("no"),
    Request("id", "init", {"steps": 5}),
    Reply("id", {"step": 1}),
]
_STATE = (77).to_bytes(8, "little") + bytes(range(200))
SNAPSHOT = Snapshot(
    77, 5, InHand(_STATE, hashlib.sha256(_STATE).digest()), False, StepRange(3, 9), frozenset({1, 63})
)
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
    mended = raw[:72] + hashlib.sha256(raw[:72]).digest() + raw[104:128]
    for candidate in (raw, mended + hashlib.sha256(mended).digest() + raw[160:]):
        try:
            snapshot = checkpoints.decode(candidate)
        except StorageError:
            continue
        assert candidate.endswith(snapshot.data) and hashlib.sha256(snapshot.data).digest() == snapshot.digest


TARGETS = {
    "wire": (check_frame, [bytes(wire.encode(message)) for message in MESSAGES]),
    "checkpoint": (check_checkpoint, [CHECKPOINT]),
}
