"""One NCCL communicator, which a thread of its own makes, watches and ends."""

import atexit
import threading
import time
from collections.abc import Callable, Sequence
from ctypes import byref, c_int, c_void_p

from mesh.kernels import DeviceError
from mesh.kernels.core.communication import Transfer
from mesh.kernels.cuda import nccl

_CONNECT_POLL_S, _WATCH_S = 0.002, 0.05
# A call that has not returned by then waits for a kernel, which only the abort can end.
_STUCK_CALL_S = 2.0
_EXIT_S = 5.0


class NcclCommunicator:
    def __init__(
        self,
        ticket: bytes,
        place: int,
        peers: int,
        stream: int,
        greetings: int,
        enter_device: Callable[[], object],
        is_idle: Callable[[], bool],
        earlier: "NcclCommunicator | None",
    ) -> None:
        """`greetings` is the address of a float for each peer. `earlier` had the stream before."""
        self._nccl, self._stream, self._handle = nccl.library(), stream, c_void_p()
        # NCCL takes one call at a time, and none after the abort.
        self._lock, self._ended = threading.Lock(), threading.Event()
        self._has_queued = self._is_up = False
        self._earlier = earlier
        self.failure, name = "", nccl.UniqueId.from_buffer_copy(ticket)

        def live() -> None:
            try:
                enter_device()
                self._connect(name, place, peers)
                self._greet(place, peers, greetings, is_idle)
                while self.is_connected:
                    self._ended.wait(_WATCH_S)
            except DeviceError as error:
                self.abort(str(error))
            finally:
                self._close()

        self._thread = threading.Thread(target=live, name="nccl", daemon=True)
        atexit.register(self._leave)
        self._thread.start()

    @property
    def is_connected(self) -> bool:
        if self._is_up:
            self._is_busy()
        return self._is_up and not self._ended.is_set()

    def exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer]) -> None:
        if self._is_up:
            self._exchange(sends, receives, 0)

    def abort(self, failure: str = "") -> None:
        if not self._ended.is_set():
            self.failure = failure
            self._ended.set()

    def wait_for_stream(self) -> None:
        """After the abort: until neither this communicator nor an earlier one can queue anything more."""
        if earlier := self._earlier:
            earlier.wait_for_stream()
        if self._has_queued:
            self._thread.join()

    def _connect(self, name: nccl.UniqueId, place: int, peers: int) -> None:
        if self._earlier:
            self._earlier.wait_for_stream()
            self._earlier = None
        if not self._ended.is_set():
            config = nccl.non_blocking()
            self._note(
                self._nccl.ncclCommInitRankConfig(byref(self._handle), peers, name, place, byref(config))
            )
            self._settle(_CONNECT_POLL_S)

    def _greet(self, place: int, peers: int, address: int, is_idle: Callable[[], bool]) -> None:
        """NCCL connects two peers at their first transfer, and waits for both. No round should."""
        others = [peer for peer in range(peers) if peer != place]
        sends = [Transfer(peer, address + 4 * place, 1) for peer in others]
        self._exchange(sends, [Transfer(peer, address + 4 * peer, 1) for peer in others], _CONNECT_POLL_S)
        while not (self._ended.is_set() or is_idle()):
            self._is_busy()
            time.sleep(_CONNECT_POLL_S)
        self._is_up = True

    def _exchange(self, sends: Sequence[Transfer], receives: Sequence[Transfer], pause_s: float) -> None:
        with self._lock:
            if self._ended.is_set():
                return
            self._has_queued = True
            self._note(self._nccl.ncclGroupStart())
            for function, transfers in ((self._nccl.ncclSend, sends), (self._nccl.ncclRecv, receives)):
                for peer, address, floats in transfers:
                    if not self._ended.is_set():
                        self._note(function(address, floats, nccl.FLOAT32, peer, self._handle, self._stream))
            self._note(self._nccl.ncclGroupEnd())
        # Until then the kernel is not on the stream, and a later launch could overtake it.
        self._settle(pause_s)

    def _settle(self, pause_s: float) -> None:
        while self._is_busy():
            time.sleep(pause_s)

    def _is_busy(self) -> bool:
        """Whether NCCL is still at its latest call. Any error that it reports ends the connection."""
        if not self._lock.acquire(timeout=_WATCH_S):
            return not self._ended.is_set()
        try:
            if self._ended.is_set():
                return False
            self._note(
                self._nccl.ncclCommGetAsyncError(self._handle, byref(status := c_int())) or status.value
            )
            return status.value == nccl.IN_PROGRESS
        finally:
            self._lock.release()

    def _note(self, status: int) -> None:
        if status not in (0, nccl.IN_PROGRESS):
            self.abort(nccl.explain(status))

    def _close(self) -> None:
        self._ended.set()
        if self._lock.acquire(timeout=_STUCK_CALL_S):
            self._lock.release()
        if self._handle:
            self._nccl.ncclCommAbort(self._handle)
        atexit.unregister(self._leave)

    def _leave(self) -> None:
        """CUDA's own clean-up would wait for a kernel that waits for a peer."""
        self.abort()
        self._thread.join(_EXIT_S)
