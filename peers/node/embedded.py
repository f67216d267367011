"""A peer inside a caller's own loop: the caller asks for the next step, and hands in its gradients."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass

from mesh.errors import MeshError
from mesh.messages import Phase
from mesh.peers.node.peer import Peer
from mesh.views.caller import CallerProgram, ShardGradients

_log = logging.getLogger("mesh")
_POLL_S = 0.05


@dataclass
class Step:
    #: It jumps after a resume or a state copy, and goes back for a replay.
    number: int
    _peer: Peer
    _program: CallerProgram
    was_run: bool = False

    def backward(self, gradients: ShardGradients) -> float | None:
        """Compute our shards with `gradients`, exchange, and update.

        It may be called for any shard, and twice. Return the loss, or None if the step was not taken.
        """
        self.was_run = True
        with self._program.handed(gradients):
            while True:
                status = self._peer.poll(_POLL_S, range(self.number, self.number + 1))
                if status.has_stopped or status.due_step != self.number:
                    break
        training = status.training
        return (
            training.losses[-1] if training and training.step == self.number + 1 and training.losses else None
        )


def steps(peer: Peer, program: CallerProgram) -> Iterator[Step]:
    """Each step as it falls due, until the peer is stopped, or the group has finished and compared states."""
    told = ""
    while not (status := peer.poll(_POLL_S, range(0))).has_stopped:
        if status.due_step is not None:
            yield (step := Step(status.due_step, peer, program))
            if not step.was_run:
                raise MeshError(f"the loop went on without calling backward for step {step.number}")
        elif status.is_over and status.phase is Phase.HALTED:
            raise MeshError("; ".join(status.troubles))
        elif status.is_over:
            return
        elif status.training and (wait := status.training.wait).is_trouble and wait.cause != told:
            _log.warning("this peer waits for %s", told := wait.cause)
