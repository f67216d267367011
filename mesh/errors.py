"""The failures that a user can cause or must hear about."""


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


class Refused(MeshError):
    """A peer answered, and declined the request."""


class Unreachable(MeshError):
    """Nobody answered at an address."""
