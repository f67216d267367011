"""Op codes, and the encoding of a rate as an op's argument."""

import math
import struct
from enum import IntEnum

from mesh.errors import BadValue

UNKNOWN_OP_RESULT = 0xFFFFFFFF
_FLOAT32_MAX = 3.4028234663852886e38


class Op(IntEnum):
    TASK = 0
    INIT = 1
    SET_LR = 3
    #: Changes the members. It occurs only as an entry of the control log.
    ROSTER = 0x100

    @property
    def changes_bits(self) -> bool:
        """Whether its entry changes a run's result from a step on. A new op does, unless it is listed."""
        return self not in (Op.INIT, Op.ROSTER)


def rate_to_bits(rate: float) -> int:
    """The bits of the float32 nearest to a valid learning rate."""
    if not math.isfinite(rate) or not 0 <= rate <= _FLOAT32_MAX:
        raise BadValue(f"the rate must be finite in float32 and not negative; got {rate}")
    return int.from_bytes(struct.pack("<f", abs(rate)), "little")


def rate_from_bits(bits: int) -> float:
    """The valid learning rate with these float32 bits."""
    rate: float = struct.unpack("<f", bits.to_bytes(4, "little"))[0]
    rate_to_bits(rate)
    return rate
