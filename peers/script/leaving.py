"""Tell a loop that was left by `break` from one that an exception has left.

Either way, Python only drops the iterator. But `break` and `return` drop it with an instruction of their own,
which cannot raise, whereas an exception drops it while the frame still points at what raised.
"""

import dis
import inspect

_DROPS = {dis.opmap[name] for name in ("POP_TOP", "POP_ITER") if name in dis.opmap}


def was_left_by_break() -> bool:
    """For a generator that is being closed. Another around it, as tqdm has, is looked through."""
    frame = inspect.currentframe()
    frame = frame and frame.f_back and frame.f_back.f_back
    while frame:
        if frame.f_code.co_code[frame.f_lasti] in _DROPS:
            return True
        frame = frame.f_back if frame.f_code.co_flags & inspect.CO_GENERATOR else None
    return False
