"""The cubic's routine rounds over ZeroMQ, as one compiled loop on the CPU that calls libzmq itself.

A frame is a header of HEADER_WORDS, whose second word is the step, and five gradients for each subtree.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numba import types

from mesh.kernels.basic.tree_reduce import reduce_in_place
from mesh.kernels.common.system import call_address, now_ns, sched_yield
from mesh.kernels.core.jit import F32, I64, F, inline, pointer_to
from mesh.kernels.cpu.compiler import c_function
from mesh.kernels.cubic.step import WIDTH, reduce_shards, update

HEADER_WORDS = 8
_DONT_WAIT, _SEND_MORE = 1, 2


class Setup(NamedTuple):
    """A row of words: addresses, counts and nanoseconds. A Seat follows for us, and one for each partner."""

    zmq_send: int
    zmq_recv: int
    router: int
    page: int
    samples: int
    shards: int
    #: Room for two rows of gradients a shard, and the lanes.
    work: int
    partners: int
    inbox_bytes: int
    patience_ns: int
    run_ns: int


class Seat(NamedTuple):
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


_SETUP_WORDS, _SEAT_WORDS = len(Setup._fields), len(Seat._fields)


def compile_relay() -> Callable[[int, int, int], int]:
    """It takes the words' address, a step and a count. It returns the steps done; ~those if one is begun."""
    compiled = c_function(_relay, types.int64(types.int64, types.int64, types.int64))
    run: Any = compiled.ctypes
    run.kept_alive = compiled
    return run  # type: ignore[no-any-return]


def _relay(address: int, first_step: int, count: int) -> int:
    w = pointer_to(np.int64, address)
    setup, seats = Setup(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10]), w + _SETUP_WORDS
    page, samples = pointer_to(np.float32, setup.page), pointer_to(np.float32, setup.samples)
    clock, rows = pointer_to(np.int64, setup.work), pointer_to(np.float32, setup.work + 16)
    own, work, until_ns = _seat(seats), rows + setup.shards * WIDTH, now_ns(clock) + setup.run_ns
    header, bounds = pointer_to(np.int32, own.header), pointer_to(np.int64, own.bounds)
    for done in range(count):
        step, frame = first_step + done, own.inbox + done * own.frame_bytes
        pointer_to(np.int64, own.header)[1] = step
        for i in range(2 * HEADER_WORDS):
            pointer_to(np.int32, frame)[i] = header[i]
        for subtree in range(own.subtrees):
            first = bounds[subtree]
            reduce_shards(page, samples, step, setup.shards, first, bounds[subtree + 1] - first, work)
            for value in range(WIDTH):
                _gradients(frame)[subtree * WIDTH + value] = work[value]
        for i in range(setup.shards * WIDTH):
            rows[i] = F(-0.0)
        _deal(own, frame, rows)
        for partner in range(1, setup.partners + 1):
            _send(setup, _seat(seats + partner * _SEAT_WORDS), frame, own.frame_bytes)
        sent_ns = now_ns(clock)
        for partner in range(1, setup.partners + 1):
            words = seats + partner * _SEAT_WORDS
            if not _await(setup, words, step, clock, sent_ns + setup.patience_ns):
                return ~done
            _deal(_seat(words), _seat(words).inbox, rows)
        reduce_in_place(rows, setup.shards, WIDTH)
        if not update(page, rows, step):
            return ~done
        for partner in range(1, setup.partners + 1):
            seats[partner * _SEAT_WORDS] = -1
        if sent_ns > until_ns:
            return done + 1
    return count


@inline
def _seat(w: I64) -> Seat:
    return Seat(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8])


@inline
def _gradients(frame: int) -> F32:
    gradients: F32 = pointer_to(np.float32, frame + 8 * HEADER_WORDS)
    return gradients


@inline
def _deal(seat: Seat, frame: int, rows: F32) -> None:
    for subtree in range(seat.subtrees):
        row = rows + pointer_to(np.int64, seat.bounds)[subtree] * WIDTH
        for value in range(WIDTH):
            row[value] = _gradients(frame)[subtree * WIDTH + value]


@inline
def _send(setup: Setup, seat: Seat, frame: int, size: int) -> None:
    if _send_part(setup, seat.route, seat.route_bytes, _SEND_MORE):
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
    seat = _seat(words)
    got, wanted = pointer_to(np.int64, seat.inbox), pointer_to(np.int64, seat.header)
    wanted[1] = step
    while True:
        # With one core a peer, ZeroMQ's own thread can work only while we do not.
        sched_yield(())
        size = call_address(
            setup.zmq_recv, (seat.dealer, seat.inbox, setup.inbox_bytes, np.int32(_DONT_WAIT))
        )
        # A partner that leaves its loop sends its slot again. That must not drive us out of ours.
        is_gradients = size >= 8 * HEADER_WORDS and np.int32(got[0]) == np.int32(wanted[0])
        if size >= 0 and not (is_gradients and 0 <= got[1] < step):
            words[0], is_wanted = size, size == seat.frame_bytes
            for i in range(HEADER_WORDS):
                is_wanted &= got[i] == wanted[i]
            return bool(is_wanted)
        if now_ns(clock) > deadline_ns:
            return False
