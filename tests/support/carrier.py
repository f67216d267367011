"""A simulated carrier. As with NCCL, rounds are matched by order alone, and a lost peer is a silence."""

import numpy as np

from mesh.tree import subtrees


class Fabric:
    """What lies between the devices of a cluster."""

    def __init__(self, rng):
        self.rng, self.failing = rng, 0.0
        #: By ticket, each place's rounds so far.
        self.connections = {}


class ToyCarrier:
    def __init__(self, fabric, program):
        self._fabric, self._program = fabric, program
        self.abort()

    @property
    def is_connected(self):
        return self._places is not None and len(self._places) == self._peers

    @property
    def carries_round(self):
        return self._program.width != 4

    def new_ticket(self):
        return self._fabric.rng.randbytes(8)

    def connect(self, ticket, place, peers):
        assert self._places is None
        self._places, self._place, self._peers = self._fabric.connections.setdefault(ticket, {}), place, peers
        self._rounds = []
        if self._fabric.rng.random() < self._fabric.failing:
            self.failure = "no route"
        else:
            self._places[place] = self._rounds

    def abort(self):
        self._places, self.failure = None, ""

    def start(self, step, spans):
        if not self.is_connected:
            return
        program, rounds, parts = self._program, self._rounds, {}
        for node in subtrees(program.shards, spans[self._place]):
            program.compute(step, node, parts.setdefault(node, np.empty(program.width, np.float32)))
        if self._fabric.rng.random() < self._fabric.failing / 8:
            self.failure = "the cable is loose"
        else:
            rounds.append((tuple(spans), parts))
        self._started = len(rounds) + bool(self.failure)

    def is_done(self):
        return self.is_connected and all(len(rounds) >= self._started for rounds in self._places.values())

    def total(self):
        """Garbage, if the peers' rounds do not fit together."""
        assert self.is_done()
        posts = [rounds[self._started - 1] for _, rounds in sorted(self._places.items())]
        parts = {node: part for _, its in posts for node, part in its.items()}
        out = np.full(self._program.width, 7, np.float32)
        if len({spans for spans, _ in posts}) == 1 and {len(part) for part in parts.values()} == {len(out)}:
            self._program.reduce(tuple(parts), list(parts.values()), out)
        return out

    def apply(self, step):
        return self._program.apply(step, ((0, self._program.shards),), [self.total()])
