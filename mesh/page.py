"""The 4096-byte view page that every peer holds. docs/formats.md has the layout."""

import sys

import numpy as np

PAGE_BYTES = 4096
LOSS_RING = 256
STEPS_PER_TASK = 64

# Offsets in 32-bit words.
_LR, _STEPS_PER_TASK, _INV_BATCH, _NEXT_STEP, _ERR, _PENDING, _ROUND, _STEP_HI = range(4, 12)
_LOW_HALF = 0xFFFFFFFF

assert sys.byteorder == "little", "pages, gradients and checkpoints are little-endian"


class ViewPage:
    def __init__(self, memory: memoryview | None = None) -> None:
        """`memory` lets a program keep the page where its kernels reach it."""
        self.data = memoryview(bytearray(PAGE_BYTES)) if memory is None else memory
        self._words = self.data.cast("I")
        self.floats = np.frombuffer(self.data, np.float32)
        self.params = self.floats[0:4]
        self.x = self.floats[0x100 // 4 : 0x500 // 4]
        self.y = self.floats[0x500 // 4 : 0x900 // 4]
        self.losses = self.floats[0x900 // 4 : 0x900 // 4 + LOSS_RING]

    def clear(self) -> None:
        self.floats[:] = 0
        self._words[_STEPS_PER_TASK] = STEPS_PER_TASK

    @property
    def step(self) -> int:
        return self._words[_STEP_HI] << 32 | self._words[_NEXT_STEP]

    @step.setter
    def step(self, step: int) -> None:
        self._words[_NEXT_STEP] = step & _LOW_HALF
        self._words[_STEP_HI] = step >> 32

    @property
    def lr(self) -> float:
        return float(self.floats[_LR])

    @lr.setter
    def lr(self, rate: float) -> None:
        self.floats[_LR] = rate

    def set_batch(self, examples: int) -> None:
        self.floats[_INV_BATCH] = np.float32(1) / np.float32(examples)

    @property
    def err(self) -> int:
        return self._words[_ERR]

    @property
    def pending(self) -> int:
        return self._words[_PENDING]

    @property
    def round(self) -> int:
        return self._words[_ROUND]

    def flag_timeout(self, step: int) -> None:
        self._words[_ERR] = self._words[_PENDING] = 1
        self._words[_ROUND] = (step + 1) & _LOW_HALF

    def clear_pending(self) -> None:
        self._words[_PENDING] = self._words[_ROUND] = 0

    def clear_err(self) -> None:
        self._words[_ERR] = 0
