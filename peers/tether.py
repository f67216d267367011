"""A daemon's tie to its launcher: it exits when its standard input closes, however the launcher ended."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress

#: How long an exiting daemon may show no sign of progress.
EXIT_WAIT_S = 20.0
_INTERVAL_S = 1.0
#: What the `mesh` command sets for itself and its daemons, spelled so that a script can be spared it.
ONE_BLAS_THREAD = "OPENBLAS_NUM_THREADS", "01"


class Tether:
    def __init__(self) -> None:
        #: True while a long step or checkpoint is on its way, False once it is stuck, and else None.
        self.is_working: Callable[[], bool | None] = lambda: None
        self._is_cut = False

    def cut(self) -> None:
        """The peer has closed, and what the process does next is its own affair."""
        self._is_cut = True

    def start(self) -> None:
        threading.Thread(target=self._watch, name="tether", daemon=True).start()

    def _watch(self) -> None:
        with open(0, "rb", buffering=0, closefd=False) as stream:
            stream.read()
        if not self._is_cut:
            signal.raise_signal(signal.SIGTERM)
        # A user's data set may block for ever, and a launcher that has died cannot kill us.
        deadline_s = time.monotonic() + EXIT_WAIT_S
        while time.monotonic() < deadline_s:
            time.sleep(_INTERVAL_S)
            if self._is_cut:
                return
            if (is_working := self.is_working()) is False:
                break
            if is_working:
                deadline_s = time.monotonic() + EXIT_WAIT_S
                # An empty line tells a launcher that lives to wait, too.
                with suppress(OSError):
                    print(file=sys.stderr, flush=True)
        os._exit(1)
