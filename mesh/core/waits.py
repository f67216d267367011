"""Say what a peer is waiting for, and what its operator can do about it."""

from typing import NamedTuple

from mesh.control.context import name_ranks
from mesh.core.lockstep import Lockstep
from mesh.messages import Phase


class Wait(NamedTuple):
    ranks: list[int]
    #: The end of a sentence that starts "it waits for".
    cause: str = ""
    #: Whether it may never end by itself.
    is_trouble: bool = False


def present_wait(machine: Lockstep, now_s: float) -> Wait:
    contacts, rounds, transfer, phase = machine.contacts, machine.rounds, machine.transfer, machine.phase

    def on(ranks: list[int], what: str, remedy: str = "") -> Wait:
        away = [rank for rank in ranks if contacts.is_gone(rank, now_s)]
        cause = f"{what}: {'; '.join(contacts.describe(rank, now_s) for rank in ranks)}"
        if away and remedy:
            cause += f". {remedy}, or if it is gone for good, `mesh evict {' '.join(map(str, away))}`"
        return Wait(ranks, cause, bool(away and remedy))

    if phase is Phase.COPYING and transfer.donor is not None:
        return on([transfer.donor], "a copy of the state")
    if phase is Phase.CATCHING_UP:
        return Wait([], f"its own computation of the steps up to {transfer.target}, where the others are")
    if phase is Phase.REPLAYING and machine.auditor.suspect:
        return Wait([], f"its own replay of the steps up to {machine.auditor.suspect.step}")
    if phase is Phase.HOLDING:
        return on(*_hold(machine, now_s))
    if machine.is_at_rest and machine.auditor.base.step < machine.replica.step:
        live = [rank for rank in rounds.partners if contacts.takes_part(rank, now_s)]
        if ranks := sorted(machine.auditor.sources) or live:
            return on(ranks, f"a digest of step {machine.replica.step} to compare", "Start it again")
    elif not machine.is_at_rest and rounds.missing:
        if rounds.missing == sorted(rounds.lost):
            return on(rounds.missing, "a peer whose folder has all its promises", "Start it again")
        if rounds.waiting_since_s is not None:
            return on(list(rounds.missing), f"the sums of step {machine.replica.step}")
    return Wait([])


def _hold(machine: Lockstep, now_s: float) -> tuple[list[int], str, str]:
    context, contacts = machine.context, machine.contacts
    others = [rank for rank in context.members if rank != context.rank]
    absent = [rank for rank in others if not contacts.live(rank, now_s)]
    if context.rank not in context.members:
        return absent or others, "every member to admit it", "Start it again"
    origins = sorted({promise.origin for promise in context.hard_state.promises} - {context.rank})
    if not origins:
        return absent or others, "every member's promise of its op", ""
    # If the origin has lost its folder, only an op that needs every member can void its proposal.
    what = f"the outcome of an op that {name_ranks(origins)} proposed, and may have committed"
    return sorted({*origins, *absent}), what, "Start it again"
