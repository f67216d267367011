"""`mesh` with one planted fault: `python -m tests.support.sabotage '["name", ARGUMENT...]' peer ...`."""

import json
import os
import signal
import sys
import time
from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from mesh import wire
from mesh.control.storage import StableStorage
from mesh.exchange.meter import Meter
from mesh.peers import cli
from mesh.peers.fused import sockets
from mesh.peers.fused.sockets import SocketSteps
from mesh.peers.node import loop
from mesh.peers.store import checkpoints
from mesh.state.replica import Replica
from mesh.state.transfer import Transfer
from mesh.views.cubic import Cubic
from mesh.views.spec import fingerprint
from mesh.views.training.trainer import Trainer


def swap(owner, name, value):
    """Unlike an assignment, this fails once the name has moved, instead of planting nothing."""
    getattr(owner, name)
    setattr(owner, name, value)


def die(*_, **__):
    os.kill(os.getpid(), signal.SIGKILL)


def after_compute(at_step, harm):
    """Harm the gradients of a step, the first time that they are computed."""
    armed = [True]
    for program in (Cubic, Trainer):

        def compute(self, step, node, out, _ready=None, honest=program.compute):
            honest(self, step, node, out)
            if step == at_step and armed and armed.pop():
                harm(out)

        swap(program, "compute", compute)

    def run(self, step, count, *rest, compiled=SocketSteps.run):
        count = min(count, at_step - step) if armed and step <= at_step else count
        return compiled(self, step, count, *rest) if count else (0, True)

    swap(SocketSteps, "run", run)


def raises(at_step):
    def harm(_):
        raise RuntimeError("planted")

    after_compute(at_step, harm)


def hangs(at_step):
    after_compute(at_step, lambda _: time.sleep(1e6))


def before_each_call(delay):
    def delayed(name, honest):
        def method(*arguments):
            delay(name)
            return honest(*arguments)

        return method

    for name in ("reset", "compute", "save"):
        swap(Trainer, name, delayed(name, getattr(Trainer, name)))


def slow(seconds):
    before_each_call(lambda _: time.sleep(seconds))


def slow_shards(path):
    """Each shard takes as many seconds longer as the file says."""

    def compute(self, step, node, *rest, honest=Trainer.compute):
        time.sleep(float(Path(path).read_text() or 0) * (node[1] - node[0]))
        honest(self, step, node, *rest)

    def run_alone(self, step, count, honest=Trainer.run_alone):
        time.sleep(float(Path(path).read_text() or 0) * self.schedule.shards)
        return honest(self, step, count)

    swap(Trainer, "compute", compute)
    swap(Trainer, "run_alone", run_alone)
    Trainer.burst = property(lambda _: 1, lambda *_: None)
    swap(Meter, "window_s", 0.3)


def braked(path):
    """A call waits until the file names it, or is gone."""

    def delay(name):
        with suppress(FileNotFoundError):
            while name not in Path(path).read_text():
                time.sleep(0.01)

    before_each_call(delay)


def die_committing():
    honest = StableStorage.keep

    def keep(self, entries=(), **changes):
        return (die if entries and self.log.run else honest)(self, entries, **changes)

    swap(StableStorage, "keep", keep)


def nan_gradients(at_step):
    after_compute(at_step, lambda out: out.fill(np.nan))


def flip_gradients(at_step):
    def harm(out):
        out.view(np.uint32)[1:] ^= 1 << 21

    after_compute(at_step, harm)


def always_wrong(from_step):
    """It counts up, since a second flip would undo the first."""
    flip_weight(from_step, 10**6, lambda byte: (byte + 1) % 256)


def flip_weight(at_step, times=1, harm=lambda byte: byte ^ 8):
    honest, armed = Replica.advance, [True] * times

    def advance(self, done, asked):
        honest(self, done, asked)
        if self.step >= at_step and armed and armed.pop():
            state = bytearray(b"".join(self.program.save()))
            state[6] = harm(state[6])
            self.program.load(memoryview(state))
        return done

    swap(Replica, "advance", advance)


def die_saving(at_step):
    honest = checkpoints.write

    def write(folder, run, snapshot):
        if snapshot.step == at_step:
            swap(os, "fsync", lambda descriptor: die(os.ftruncate(descriptor, 200)))
        honest(folder, run, snapshot)

    swap(checkpoints, "write", write)


def die_donating():
    honest = Transfer.serve
    swap(Transfer, "chunk_bytes", 256)
    swap(
        Transfer,
        "serve",
        lambda self, rank, want, now_s: (die if want.offset else honest)(self, rank, want, now_s),
    )


def stopped_in_a_finaliser():
    """SIGTERM lands in a `__del__` while the program loads, where Python lets no exception out."""

    class Garbage:
        def __del__(self):
            signal.raise_signal(signal.SIGTERM)

    def load(self, backend, honest=Cubic.__init__):
        Garbage()
        honest(self, backend)

    swap(Cubic, "__init__", load)


def seldom_looks():
    """Many steps pass between two looks at the sockets, as on a very quick machine."""
    swap(loop, "_LOOK_INTERVAL_S", 0.1)


def hidden_libzmq():
    """pyzmq's backend seems to be no shared library."""
    swap(sockets, "zmq", SimpleNamespace(backend=SimpleNamespace(Socket=json.JSONDecoder)))


def numerics(version):
    swap(fingerprint, "NUMERICS_VERSION", version)


def protocol(version):
    swap(wire, "PROTOCOL_VERSION", version)
    swap(wire, "_PREFIXES", {kind: b"LM" + bytes([version, old[3]]) for kind, old in wire._PREFIXES.items()})


if __name__ == "__main__":
    name, *arguments = json.loads(sys.argv.pop(1))
    globals()[name](*arguments)
    cli.main()
