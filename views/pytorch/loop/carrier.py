"""The carrier of a loop's program. It takes the rounds of `step.backward`."""

from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import torch

from mesh.kernels.core.communication import CommStream
from mesh.kernels.core.tensor import Memory, Tensor
from mesh.program import Floats
from mesh.tree import Span
from mesh.views.carrier.base import RoundShape, TreeCarrier
from mesh.views.carrier.buckets import BUCKET_FLOATS
from mesh.views.carrier.reduction import Outflow
from mesh.views.pytorch.loop.backward import Backward, DeviceTotal
from mesh.views.pytorch.loop.program import LoopProgram
from mesh.views.pytorch.overlap import Habits, LastPass


class LoopCarrier(TreeCarrier):
    def __init__(self, program: LoopProgram, stream: CommStream, bucket_floats: int = BUCKET_FLOATS) -> None:
        super().__init__(stream, bucket_floats)
        self._program, self._held = program, list[torch.Tensor]()
        self._habits = lru_cache(maxsize=8)(lambda layout: Habits(layout.parameters))

    @property
    def carries_round(self) -> bool:
        return isinstance(self._program.open_round, Backward)

    @property
    def _backward(self) -> Backward:
        round_ = self._program.open_round
        assert isinstance(round_, Backward)
        return round_

    def _shape(self) -> RoundShape:
        return RoundShape(self._program.width, self._backward.layout.size, self._program.stamp)

    def _vectors(self, number: int) -> Sequence[Tensor]:
        width, device = self._program.width, self._program.backend.device
        self._held = [vector for vector in self._held if len(vector) >= width]
        while len(self._held) < number:
            self._held.append(torch.empty(width, dtype=torch.float32, device=device))
        return [Memory(device.type, v.data_ptr(), 4 * width, v).tensor((width,)) for v in self._held[:number]]

    def _compute(self, step: int, node: Span, vector: int, outflow: Outflow | None) -> None:
        program, backward, out = self._program, self._backward, self._held[vector]

        def compute() -> None:
            last = LastPass(self._habits(backward.layout), outflow) if outflow else None
            tail = backward.compute_on_device(node, out[: backward.device_floats], last)
            stamped = np.append(tail, np.float32(program.stamp * (node[1] - node[0])))
            # From pageable memory, the copy has read its source by the time that it returns.
            out[backward.device_floats : program.width].copy_(torch.from_numpy(stamped), non_blocking=True)

        program.run_in_caller(compute)

    def _read(self, total: Tensor, out: Floats) -> None:
        torch.from_numpy(out).copy_(self._held[0][: total.size])

    def _apply(self, step: int, total: Tensor, shards: int) -> bool:
        size = self._backward.device_floats
        tail = self._held[0][size : total.size].cpu().numpy().copy()
        return self._program.deliver(
            step, float(tail[-1]), shards, DeviceTotal(self._held[0][:size], tail[:-1])
        )
