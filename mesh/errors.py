"""The failures that a user can cause or must hear about."""

from collections.abc import Iterable


class MeshError(Exception):
    """A failure whose message names its cause. The command line prints it without a traceback."""


class BadValue(MeshError):
    """A value from a job file, a message or a stored file has the wrong type or range."""


class BadMessage(MeshError):
    """Bytes from the network are not a message of this protocol."""


class WrongVersion(BadMessage):
    """The sender speaks another version of the protocol."""


class StorageError(MeshError):
    """The state folder cannot be read or written."""


class Evicted(MeshError):
    """A daemon is no longer a member. A launcher knows it by these words, and does not restart it."""

    WORDS = "was evicted from its group"

    def __init__(self, rank: int) -> None:
        super().__init__(f"rank {rank} {self.WORDS}. To join afresh, start it on an empty --state folder")


#: In the last line of a daemon that has left. A launcher knows it by these words, and lets the others go on.
LEFT_WORDS = "has left its group"


class OutOfStep(MeshError):
    """Peers' loops have reached different rounds. A partner knows it by these words, and fails as well."""

    WORDS = "the peers do not make the same calls of backward, map and stop"

    @classmethod
    def at(cls, step: int) -> "OutOfStep":
        return cls(
            f"in step {step}, {cls.WORDS}. "
            "Those must not depend on step.leader, the clock, or anything else outside the state"
        )


class Refused(MeshError):
    """A peer answered, and declined the request."""


class Unreachable(MeshError):
    """Nobody answered at an address."""


def name_ranks(ranks: Iterable[int]) -> str:
    numbers = sorted(ranks)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
