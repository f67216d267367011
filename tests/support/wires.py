"""Streams and communicators for carriers in one process, on the CPU. A seed decides when queued work runs."""

import ctypes
import random
from collections import defaultdict, deque

import numpy as np

from mesh.kernels.devices import open_backend
from mesh.tree import share, subtrees
from mesh.views.programs import open_carrier


class Wires:
    """Work runs at once, or as late as it can, or in between."""

    def __init__(self, seed):
        self.random, self.streams, self.backend = random.Random(seed), [], open_backend("cpu")
        self.haste = (1.0, 0.0, 0.5)[seed % 3]
        #: What is on its way, by ticket, sender and receiver.
        self.messages = defaultdict(deque)
        self.floats_sent = 0

    def run(self, chance):
        while self.random.random() < chance:
            if not any(stream.advance() for stream in self.random.sample(self.streams, len(self.streams))):
                return


class Stream:
    device = "cpu"

    def __init__(self, wires):
        self.wires, self.exchanges = wires, 0
        #: Each returns whether it has run.
        self._queue = deque()
        wires.streams.append(self)

    def put(self, work):
        self._queue.append(work)
        self.wires.run(self.wires.haste)

    def advance(self):
        return bool(self._queue and self._queue[0]() and self._queue.popleft())

    def new_ticket(self):
        return self.wires.random.randbytes(128)

    def connect(self, ticket, place, peers):
        return Communicator(self, ticket, place)

    def wait_for_compute(self):
        """The CPU computes at once."""

    def hold_compute(self):
        while self._queue:
            assert self.advance(), "the compute stream would wait for another peer"

    def finish_compute(self):
        """It has."""

    def is_idle(self):
        self.wires.run(0.9)
        return not self._queue

    def empty(self, floats):
        return self.wires.backend.upload(np.full(floats, np.nan, np.float32))

    def bind(self, launch):
        run = self.wires.backend.bind([launch])
        return lambda: self.put(lambda: run() or True)

    def write(self, tensor, array):
        assert not self._queue
        ctypes.memmove(tensor.address, array.ctypes.data, array.nbytes)

    def read(self, tensor, out):
        assert not self._queue
        ctypes.memmove(out.ctypes.data, tensor.address, out.nbytes)


class Communicator:
    """As NCCL's may, an aborted one's queued exchanges send what they find, and receive nothing."""

    def __init__(self, stream, ticket, place):
        self._stream, self._ticket, self._place = stream, ticket, place
        self.is_connected, self.failure = True, ""

    def abort(self, failure=""):
        if self.is_connected:
            self.is_connected, self.failure = False, failure

    def exchange(self, sends, receives):
        if not self.is_connected:
            return
        wires, awaited = self._stream.wires, list(receives)

        def send():
            for peer, address, floats in sends:
                wires.messages[self._ticket, self._place, peer].append(ctypes.string_at(address, 4 * floats))
                wires.floats_sent += floats
            return True

        def receive():
            while awaited and self.is_connected:
                peer, address, floats = awaited[0]
                if not (line := wires.messages[self._ticket, peer, self._place]):
                    return False
                if len(data := line.popleft()) != 4 * floats:
                    self.abort("a message has the wrong size")
                else:
                    ctypes.memmove(address, data, len(data))
                del awaited[0]
            return True

        self._stream.exchanges += 1
        self._stream.put(send)
        self._stream.put(receive)


class Places:
    """A carrier for each place. They share one program, whose state is what every peer's would be."""

    def __init__(self, program, peers, seed=0, bucket_floats=64):
        self.program, self.wires = program, Wires(seed)
        self.carriers = [open_carrier(program, Stream(self.wires), bucket_floats) for _ in range(peers)]
        self.connect()

    def connect(self):
        ticket = self.carriers[0].new_ticket()
        for place, carrier in enumerate(self.carriers):
            carrier.connect(ticket, place, len(self.carriers))

    def start(self, step, spans):
        for carrier in self.wires.random.sample(self.carriers, len(self.carriers)):
            carrier.start(step, spans)

    def done(self):
        """Whether each is, once nothing moves any more."""
        for _ in range(4):
            self.wires.run(1)
            answers = [carrier.is_done() for carrier in self.carriers]
        return answers

    def take_round(self, step, spans):
        """Every place must get the host's bytes. Return whether the round was finite."""
        self.start(step, spans)
        assert all(self.done()), [carrier.failure for carrier in self.carriers]
        wanted = host_total(self.program, step, spans).tobytes()
        for place, carrier in enumerate(self.carriers):
            assert carrier.total().tobytes() == wanted, f"{step=} {spans=} {place=}"
        return self.wires.random.choice(self.carriers).apply(step)


def host_total(program, step, spans):
    """What peers with those spans would add up on the host."""
    nodes = tuple(node for span in spans for node in subtrees(spans[-1][1], span))
    total, *parts = np.empty((1 + len(nodes), program.width), np.float32)
    for node, part in zip(nodes, parts, strict=True):
        program.compute(step, node, part)
    program.reduce(nodes, parts, total)
    return total


def host_round(program, step, shards):
    return program.apply(step, ((0, shards),), [host_total(program, step, [(0, shards)])])


def spans_at(step, shards, peers):
    """Even at first, and then cut anywhere."""
    if step < 2:
        return [share(shards, peers, place) for place in range(peers)]
    cuts = sorted(random.Random(step * peers).choices(range(shards + 1), k=peers - 1))
    return list(zip([0, *cuts], [*cuts, shards], strict=True))


def state_of(program):
    return b"".join(program.save())
