"""Routine rounds over ZeroMQ, as one compiled loop on the CPU that calls libzmq and the program itself.

A frame is a header of HEADER_WORDS, whose second word is the step, and the gradients of each subtree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from mesh.kernels.common.system import call_address, now_ns, sched_yield
from mesh.kernels.core.jit import F32, I64, F, inline, pointer_to
from mesh.kernels.cpu.compiler import c_function

HEADER_WORDS = 8
_DONT_WAIT, _SEND_MORE = 1, 2


class Setup(NamedTuple):
    """A row of words: addresses, counts and times. A Member follows for us, and one for each partner."""

    zmq_send: int
    zmq_recv: int
    router: int
    #: These three are a NativeStep.
    compute: int
    apply: int
    state: int
    shards: int
    width: int
    #: Room for the clock, and a row of gradients for each shard.
    work: int
    partners: int
    inbox_bytes: int
    patience_ns: int
    run_ns: int


class Member(NamedTuple):
    #: The size of the frame that the inbox holds, or -1. The loop writes this.
    held_bytes: int
    #: Where the partner's frames arrive. Our own are kept here, one after another.
    inbox: int
    frame_bytes: int
    header: int
    subtrees: int
    #: The first shard of each subtree, and then the end of the last.
    bounds: int
    dealer: int
    route: int
    route_bytes: int


_SETUP_WORDS, _MEMBER_WORDS = len(Setup._fields), len(Member._fields)


def compile_rounds() -> Callable[[int, int, int], int]:
    """It takes the words' address, a step and a count. It returns the steps done; ~those if one is begun."""
    compiled = c_function(_rounds, types.int64(types.int64, types.int64, types.int64))
    run: Any = compiled.ctypes
    run.kept_alive = compiled
    return run  # type: ignore[no-any-return]


def _rounds(address: int, first_step: int, count: int) -> int:
    w = pointer_to(np.int64, address)
    setup = Setup(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], w[12])
    members, width = w + _SETUP_WORDS, setup.width
    clock, rows = pointer_to(np.int64, setup.work), pointer_to(np.float32, setup.work + 16)
    own, until_ns = _member(members), now_ns(clock) + setup.run_ns
    header, bounds = pointer_to(np.int32, own.header), pointer_to(np.int64, own.bounds)
    for done in range(count):
        step, frame = first_step + done, own.inbox + done * own.frame_bytes
        pointer_to(np.int64, own.header)[1] = step
        for i in range(2 * HEADER_WORDS):
            pointer_to(np.int32, frame)[i] = header[i]
        for subtree in range(own.subtrees):
            first, out = bounds[subtree], frame + 8 * HEADER_WORDS + 4 * subtree * width
            call_address(setup.compute, (setup.state, step, first, bounds[subtree + 1] - first, out))
        for i in range(setup.shards * width):
            rows[i] = F(-0.0)
        _deal(own, frame, rows, width)
        for partner in range(1, setup.partners + 1):
            _send(setup, _member(members + partner * _MEMBER_WORDS), frame, own.frame_bytes)
        sent_ns = now_ns(clock)
        for partner in range(1, setup.partners + 1):
            words = members + partner * _MEMBER_WORDS
            if not _await(setup, words, step, clock, sent_ns + setup.patience_ns):
                return ~done
            _deal(_member(words), _member(words).inbox, rows, width)
        if not call_address(setup.apply, (setup.state, step, rows)):
            return ~done
        for partner in range(1, setup.partners + 1):
            members[partner * _MEMBER_WORDS] = -1
        if sent_ns > until_ns:
            return done + 1
    return count


@inline
def _member(w: I64) -> Member:
    return Member(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8])


@inline
def _deal(member: Member, frame: int, rows: F32, width: int) -> None:
    gradients = pointer_to(np.float32, frame + 8 * HEADER_WORDS)
    for subtree in range(member.subtrees):
        row = rows + pointer_to(np.int64, member.bounds)[subtree] * width
        for value in range(width):
            row[value] = gradients[subtree * width + value]


@inline
def _send(setup: Setup, member: Member, frame: int, size: int) -> None:
    if _send_part(setup, member.route, member.route_bytes, _SEND_MORE):
        _send_part(setup, frame, size, 0)


@inline
def _send_part(setup: Setup, part: int, size: int, flags: int) -> bool:
    """A ROUTER drops what it cannot deliver, so only a signal fails a call."""
    tries = 1000
    while (
        tries and call_address(setup.zmq_send, (setup.router, part, size, np.int32(flags | _DONT_WAIT))) < 0
    ):
        tries -= 1
    return tries > 0


@inline
def _await(setup: Setup, words: I64, step: int, clock: I64, deadline_ns: int) -> bool:
    """Whether the partner's next frame comes in time, and is the one that we expect, byte for byte."""
    member = _member(words)
    got, wanted = pointer_to(np.int64, member.inbox), pointer_to(np.int64, member.header)
    wanted[1] = step
    while True:
        # With one core a peer, ZeroMQ's own thread can work only while we do not.
        sched_yield(())
        size = call_address(
            setup.zmq_recv, (member.dealer, member.inbox, setup.inbox_bytes, np.int32(_DONT_WAIT))
        )
        # A partner that leaves its loop sends its slot again. That must not drive us out of ours.
        is_gradients = size >= 8 * HEADER_WORDS and np.int32(got[0]) == np.int32(wanted[0])
        if size >= 0 and not (is_gradients and 0 <= got[1] < step):
            words[0], is_wanted = size, size == member.frame_bytes
            for i in range(HEADER_WORDS):
                is_wanted &= got[i] == wanted[i]
            return bool(is_wanted)
        if now_ns(clock) > deadline_ns:
            return False
