"""A thread that keeps a peer heard while its main thread is loading, inside a long call, or elsewhere."""

import threading
import time
from collections.abc import Callable

_PATIENCE_S, _INTERVAL_S = 0.2, 0.05


class ControlThread:
    """Whoever holds `lock` may use the link and the state machine. A long call gives it up."""

    def __init__(self, act: Callable[[], object], timeout_s: float) -> None:
        self.act, self.lock = act, threading.Lock()
        #: When the main thread last looked at the sockets.
        self.attended_s = 0.0
        #: What ended the thread. The main thread raises it.
        self.failure: Exception | None = None
        self._patience_s, self._interval_s = min(_PATIENCE_S, timeout_s / 8), min(_INTERVAL_S, timeout_s / 16)
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="control", daemon=True)
        self._thread.start()

    def close(self) -> None:
        self._closing.set()
        self._thread.join()

    def _run(self) -> None:
        while not self._closing.wait(self._interval_s):
            is_needed = time.monotonic() - self.attended_s > self._patience_s
            if is_needed and self.lock.acquire(timeout=self._interval_s):
                try:
                    self.act()
                except Exception as error:
                    self.failure = error
                    return
                finally:
                    self.lock.release()
