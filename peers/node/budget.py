"""Bound the share of the time that one kind of work takes from training."""

# So much may be spent at once after a quiet spell, counted in the time that it has to be earned in.
_SAVED_UP_S = 0.5


class Budget:
    def __init__(self, share: float) -> None:
        self._share = share
        #: When the work done so far will have been earned.
        self.open_s = 0.0

    def spend(self, began_s: float, ended_s: float) -> None:
        self.open_s = max(self.open_s, began_s - _SAVED_UP_S) + (ended_s - began_s) / self._share
