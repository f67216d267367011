"""Run the calls that may take long, and tell a slow one from one that is stuck."""

from collections.abc import Callable
from typing import Protocol, TypeVar, TypeVarTuple

from mesh.limits import UNMEASURED_TIMEOUTS

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

#: A call is stuck once it takes this many times the longest of its kind.
_SLOWDOWN = 10


class Lock(Protocol):
    """While it is released, another thread may use the state machine as `Lockstep.attend` says."""

    def acquire(self) -> object: ...

    def release(self) -> object: ...


class Activity:
    """The lock is released during a call.

    The other thread also does the timing, so a quick call never reads a clock, and counts as taking no time.
    """

    def __init__(self, timeout_s: float = 0.0, lock: Lock | None = None) -> None:
        self._release: Callable[[], object] = lock.release if lock else lambda: None
        self._acquire: Callable[[], object] = lock.acquire if lock else lambda: None
        #: The call that is running, in words that follow "is".
        self.name = ""
        self.elapsed_s = 0.0
        self._timeout_s = timeout_s
        self._since_s: float | None = None
        self._longest_s: dict[str, float] = {}

    @property
    def is_stuck(self) -> bool:
        if self.name not in self._longest_s:
            return self.elapsed_s > UNMEASURED_TIMEOUTS * self._timeout_s
        return self.elapsed_s > max(_SLOWDOWN * self._longest_s[self.name], self._timeout_s / 2)

    def call(self, name: str, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """For work that takes about as long each time."""
        self.name = name
        self._release()
        try:
            return function(*arguments)
        finally:
            self._acquire()
            if self.elapsed_s >= self._longest_s.get(name, 0.0):
                self._longest_s[name] = self.elapsed_s
            self.name, self.elapsed_s, self._since_s = "", 0.0, None

    def call_once(self, name: str, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """For work whose time says nothing about the next time."""
        self.begin(name)
        try:
            return function(*arguments)
        finally:
            self.end()

    def begin(self, name: str) -> None:
        """With `end`, as `call_once`, for work that is not one call."""
        self.name = name
        self._release()

    def end(self) -> None:
        self._acquire()
        self.name, self.elapsed_s, self._since_s = "", 0.0, None

    def callback(self, function: Callable[[T], None]) -> Callable[[T], None]:
        """Let a running call use the state machine."""

        def guarded(argument: T) -> None:
            self._acquire()
            try:
                function(argument)
            finally:
                self._release()

        return guarded

    def observe(self, now_s: float) -> None:
        if self.name:
            self._since_s = now_s if self._since_s is None else self._since_s
            self.elapsed_s = now_s - self._since_s

    def forget(self) -> None:
        """A new run may compile anew, and its steps may be of another size."""
        self._longest_s.clear()
