"""Tell the user what was read."""

import logging
from collections.abc import Sequence

#: It starts each line, so that `mesh run` can print once what all its peers say.
PREFIX = "data: "
WARNING = f"{PREFIX}warning: "
LOGGER = logging.getLogger("mesh.data")
_MOST_LISTED, _MOST_CHARACTERS = 12, 60


def say(text: str) -> None:
    LOGGER.info("%s%s", PREFIX, text)


def warn(text: str) -> None:
    LOGGER.warning("%s%s", WARNING, text)


def quoted(text: str) -> str:
    return repr(text[:_MOST_CHARACTERS])


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listing(items: Sequence[object]) -> str:
    more = len(items) - _MOST_LISTED
    return ", ".join(map(str, items[:_MOST_LISTED])) + f" and {more:,} more" * (more > 0)
