"""The precision of products in the exact mode that this thread is in."""

import threading


class _Current(threading.local):
    precision = "fp32"


current = _Current()


def is_fixed16() -> bool:
    return current.precision == "fixed16"
