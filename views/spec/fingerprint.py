"""What must be equal on all peers of a run. Keys and values are stored, so they never change."""

from collections.abc import Mapping

from mesh.kernels import NUMERICS_VERSION

THREADS_KEY = "--threads"
EXAMPLES_KEY = "the content of data.train"
TF32_KEY = "the environment's TF32 setting"

#: Stored runs of an earlier release lack these. Each only checks more, so such a run may go on.
LATER_KEYS = (EXAMPLES_KEY, TF32_KEY)


def fingerprint_of(kind: str, *parts: Mapping[str, str]) -> dict[str, str]:
    """A mismatch names the first key that differs, so the broadest come first."""
    head = {"numerics version": str(NUMERICS_VERSION), "job": kind}
    return head | {key: value for part in parts for key, value in part.items()}
