"""Logs: one line an event on standard error, as text or as JSON."""

import json
import logging
import sys
import threading
from datetime import datetime

from mesh.peers.text import printable
from mesh.views.data import report

_log = logging.getLogger("mesh")
_relayed, _relaying = set[str](), threading.Lock()


class _Lines(logging.Handler):
    def __init__(self, as_json: bool, rank: int | None) -> None:
        super().__init__()
        self._as_json, self.rank = as_json, rank

    def emit(self, record: logging.LogRecord) -> None:
        message, rank = record.getMessage(), getattr(record, "rank", self.rank)
        time = datetime.fromtimestamp(record.created).astimezone()
        if self._as_json:
            fields = {"time": time.isoformat(timespec="milliseconds"), "level": record.levelname.lower()}
            line = json.dumps(fields | {"rank": rank, "message": message})
        elif record.levelno >= logging.ERROR:
            line = printable(f"error: {message}")
        else:
            line = printable(message if rank is None else f"{time:%Y-%m-%d %H:%M:%S} rank {rank}: {message}")
        try:
            # Looked up each time, because a progress bar replaces it.
            sys.stderr.write(line + "\n")
            sys.stderr.flush()
        except OSError:
            self.handleError(record)


def configure(
    as_json: bool = False, rank: int | None = None, quiet: bool = False, describes_data: bool = False
) -> None:
    _relayed.clear()
    report.LOGGER.setLevel(logging.INFO if describes_data else logging.WARNING)
    _log.handlers, _log.propagate = [_Lines(as_json, rank)], False
    _log.setLevel(logging.WARNING if quiet else logging.INFO)


def name_rank(rank: int) -> None:
    """A peer that joins learns its rank late."""
    for handler in _log.handlers:
        if isinstance(handler, _Lines):
            handler.rank = rank


def parse_line(line: str) -> tuple[str, bool]:
    """The message in a line of a daemon's output, and whether it is the error that ended the daemon."""
    try:
        # A script's progress bar leaves its own text before ours.
        fields = json.loads(line[max(0, line.rfind('{"time": ')) :])
        return str(fields["message"]), fields["level"] == "error"
    except (ValueError, KeyError, TypeError, RecursionError):
        return line.rstrip(), False


def relay(rank: int, message: str, describes_data: bool = True) -> None:
    """Every daemon reads the data, and what they say of it is printed once."""
    if not message.startswith(report.PREFIX):
        _log.warning("%s", message, extra={"rank": rank})
        return
    with _relaying:
        if describes_data and message not in _relayed:
            _relayed.add(message)
            _log.log(logging.WARNING if message.startswith(report.WARNING) else logging.INFO, "%s", message)
