"""The carrier of a Trainer, whose gradients come from layers or from a PyTorch model."""

from collections.abc import Sequence

from mesh.kernels.core.communication import CommStream
from mesh.kernels.core.tensor import Tensor
from mesh.program import Floats
from mesh.tree import Span
from mesh.views.carrier.base import RoundShape, TreeCarrier
from mesh.views.carrier.buckets import BUCKET_FLOATS
from mesh.views.carrier.reduction import Outflow
from mesh.views.training.trainer import Trainer


class TrainerCarrier(TreeCarrier):
    def __init__(self, trainer: Trainer, stream: CommStream, bucket_floats: int = BUCKET_FLOATS) -> None:
        super().__init__(stream, bucket_floats)
        self._trainer, self._held = trainer, list[Tensor]()
        self._vectors(1)

    @property
    def carries_round(self) -> bool:
        return True

    def _shape(self) -> RoundShape:
        """Parameters that are exempt from weight decay lie after the others, and come from all layers."""
        parameters = self._trainer.source.workspace.parameters
        return RoundShape(self._trainer.width, parameters.decayed_size or parameters.trained_size)

    def _vectors(self, number: int) -> Sequence[Tensor]:
        while len(self._held) < number:
            self._held.append(self._trainer.backend.zeros((self._trainer.width,)))
        return self._held[:number]

    def _compute(self, step: int, node: Span, vector: int, outflow: Outflow | None) -> None:
        self._trainer.compute_on_device(step, node, self._held[vector], outflow)

    def _read(self, total: Tensor, out: Floats) -> None:
        self._trainer.backend.read(total, out)

    def _apply(self, step: int, total: Tensor, shards: int) -> bool:
        return self._trainer.apply_on_device(step, total)
