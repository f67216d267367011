"""A peer inside a caller's own loop: the caller asks for the next step, and hands in its gradients."""

from collections.abc import Iterator
from dataclasses import dataclass

from mesh.errors import MeshError
from mesh.messages import Phase
from mesh.peers.node.peer import Peer
from mesh.views.caller import CallerProgram, ShardGradients

_POLL_S = 0.05


@dataclass(frozen=True)
class Step:
    #: It jumps after a resume or a state copy, and goes back for a replay.
    number: int
    _peer: Peer
    _program: CallerProgram

    def backward(self, gradients: ShardGradients) -> float | None:
        """Compute our shards with `gradients`, exchange, and update.

        It may be called for any shard, and twice. Return the loss, or None if the step was not taken.
        """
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
    """Each step as it falls due, until the peer is stopped, or has finished and compared its state."""
    while not (status := peer.poll(_POLL_S, range(0))).has_stopped:
        if status.due_step is not None:
            yield Step(status.due_step, peer, program)
        elif status.phase is Phase.HALTED:
            raise MeshError("; ".join(status.troubles))
        elif status.phase is Phase.FINISHED and status.training and not status.training.wait.ranks:
            return
