"""Measure where the time of a peer's steps goes, and declare its pace."""

from enum import IntEnum
from typing import NamedTuple

from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.messages import Pace

# A pace is declared anew once a time has changed by this factor. An exchange's varies more.
_MARKED, _MARKED_EXCHANGE = 1.2, 2.0


class Work(IntEnum):
    COMPUTING = 0
    SENDING = 1
    WAITING = 2
    UPDATING = 3


class StepTime(NamedTuple):
    """The mean seconds of a step, in the order of Work."""

    computing: float = 0.0
    sending: float = 0.0
    waiting: float = 0.0
    updating: float = 0.0


class Load(NamedTuple):
    """What steps must have in common to be compared."""

    shards: int
    #: As `exchange_cost` gives it; 0 outside rounds.
    exchange: float = 0.0


class Meter:
    """It reads no clock: the time from one lap to the next goes to whatever was `doing` meanwhile."""

    window_s = 1.5
    probe_window_s = 0.25
    _is_warm: bool
    _window: list[float]
    _longest: list[float]

    def __init__(self, context: Context, contacts: Contacts) -> None:
        self._balances, self._contacts = context.settings.balances, contacts
        #: None while there is nothing to do.
        self.doing: Work | None = None
        #: In the latest window.
        self.step_time = StepTime()
        #: While set, windows are short. The first pace that they give clears it.
        self.is_probing = False
        self._lap_s, self._spent, self._done = 0.0, [0.0] * len(Work), 0
        self._begin(None)

    def count(self, steps: int, load: Load | None) -> None:
        """The work in hand has ended so many steps. Without a load, they say nothing of the pace."""
        self._done = steps
        if load != self._load:
            self._begin(load)

    def probe(self) -> None:
        self.is_probing = True
        self._begin(None)

    def lap(self, now_s: float) -> None:
        if self.doing is not None:
            self._spent[self.doing] += now_s - self._lap_s
        self._lap_s, self.doing = now_s, None
        if not self._done:
            return
        # The first step under a new load may compile.
        if self._is_warm:
            self._steps += self._done
            self._window = [a + b for a, b in zip(self._window, self._spent, strict=True)]
            if self._done == 1 and sum(self._spent) > sum(self._longest):
                self._longest = self._spent
            if self._is_full():
                self._close()
        self._is_warm, self._spent, self._done = True, [0.0] * len(Work), 0

    def _begin(self, load: Load | None) -> None:
        self._load, self._is_warm = load, False
        self._earlier: Pace | None = None
        self._clear()

    def _clear(self) -> None:
        self._steps, self._window, self._longest = 0, [0.0] * len(Work), [0.0] * len(Work)

    def _is_full(self) -> bool:
        if self.is_probing:
            return sum(self._window) >= self.probe_window_s
        return self._steps > 1 and sum(self._window) >= self.window_s

    def _close(self) -> None:
        """The longest step is left out of the pace, since it may hold an audit or a validation."""
        steps, window, longest = self._steps, self._window, self._longest
        self.step_time = usual = StepTime(*(seconds / steps for seconds in window))
        if steps > 1 and any(longest):
            usual = StepTime(*(max(0.0, a - b) / (steps - 1) for a, b in zip(window, longest, strict=True)))
        self._clear()
        load, declared = self._load, self._contacts.own.pace
        if not (load and load.shards and self._balances):
            return
        if load.exchange:
            exchange_s = (usual.sending + usual.waiting) / load.exchange
            pace = Pace(usual.computing / load.shards, usual.updating, exchange_s)
        else:
            shard_s = (usual.computing + usual.updating) / load.shards
            pace = Pace(shard_s, 0.0, declared.exchange_s if declared else 0.0, is_alone=True)
        earlier, self._earlier = self._earlier, pace
        if earlier:
            # So a peer is slow only if it has been in two windows.
            pace = min(earlier, pace, key=lambda each: each.shard_s)
            if self.is_probing or not declared or _differ(declared, pace):
                self._contacts.declare(pace=pace)
            self.is_probing = False


def _differ(old: Pace, new: Pace) -> bool:
    # An update or an exchange that is small beside a shard does not decide a split.
    times = (
        (old.shard_s, new.shard_s, _MARKED),
        (old.shard_s + old.update_s, new.shard_s + new.update_s, _MARKED),
        (old.shard_s + old.exchange_s, new.shard_s + new.exchange_s, _MARKED_EXCHANGE),
    )
    return old.is_alone != new.is_alone or any(max(a, b) > factor * min(a, b) for a, b, factor in times)
