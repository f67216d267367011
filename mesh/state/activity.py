"""Run the calls that may take long, and tell a slow one from one that is stuck."""

from collections.abc import Callable
from typing import TypeVar, TypeVarTuple

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

#: A call is stuck once it takes this many times the longest of its kind.
_SLOWDOWN = 10
#: With none to compare it to, it has this many timeouts.
UNMEASURED_TIMEOUTS = 120


class Activity:
    """Between `release` and `acquire`, another thread may use the state machine as `Lockstep.attend` says.

    That thread also does the timing, so a quick call never reads a clock, and counts as taking no time.
    """

    def __init__(self, timeout_s: float = 0.0) -> None:
        self.release: Callable[[], object] = lambda: None
        self.acquire: Callable[[], object] = lambda: None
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
        self.release()
        try:
            return function(*arguments)
        finally:
            self.acquire()
            if self.elapsed_s >= self._longest_s.get(name, 0.0):
                self._longest_s[name] = self.elapsed_s
            self.name, self.elapsed_s, self._since_s = "", 0.0, None

    def call_once(self, name: str, function: Callable[[*Ts], T], *arguments: *Ts) -> T:
        """For work whose time says nothing about the next time."""
        try:
            return self.call(name, function, *arguments)
        finally:
            self._longest_s.pop(name, None)

    def callback(self, function: Callable[[T], None]) -> Callable[[T], None]:
        """Let a running call use the state machine."""

        def guarded(argument: T) -> None:
            self.acquire()
            try:
                function(argument)
            finally:
                self.release()

        return guarded

    def observe(self, now_s: float) -> None:
        if self.name:
            self._since_s = now_s if self._since_s is None else self._since_s
            self.elapsed_s = now_s - self._since_s

    def forget(self) -> None:
        """A new run may compile anew, and its steps may be of another size."""
        self._longest_s.clear()
