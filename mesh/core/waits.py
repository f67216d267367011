"""Say what a peer is waiting for, and what its operator can do about it."""

from typing import NamedTuple

from mesh.core.parts import Parts
from mesh.errors import name_ranks
from mesh.messages import Phase


class Wait(NamedTuple):
    ranks: list[int]
    #: The end of a sentence that starts "it waits for".
    cause: str = ""
    #: Whether it may never end by itself.
    is_trouble: bool = False


def present_wait(parts: Parts, phase: Phase, is_at_rest: bool, now_s: float) -> Wait:
    contacts, rounds, transfer = parts.contacts, parts.rounds, parts.transfer

    def on(ranks: list[int], what: str, remedy: str = "") -> Wait:
        away = [rank for rank in ranks if contacts.is_gone(rank, now_s)]
        cause = f"{what}: {'; '.join(contacts.describe(rank, now_s) for rank in ranks)}"
        if away and remedy:
            cause += f". {remedy}, or if it is gone for good, `mesh evict {' '.join(map(str, away))}`"
        return Wait(ranks, cause, bool(away and remedy))

    if phase is Phase.COPYING and transfer.donor is not None:
        return on([transfer.donor], "a copy of the state")
    if phase is Phase.CATCHING_UP and transfer.target is None:
        return Wait([], f"the steps that rank {contacts.own.donor} passes on, while the others train on")
    if phase is Phase.STANDBY:
        gone = [rank for rank in rounds.assignment.partners if contacts.is_gone(rank, now_s)]
        return on(gone, "the peers that train", "Start it again") if gone else Wait([])
    if phase is Phase.CATCHING_UP:
        return Wait([], f"its own computation of the steps up to {transfer.target}, where the others are")
    if phase is Phase.REPLAYING and parts.auditor.suspect:
        return Wait([], f"its own replay of the steps up to {parts.auditor.suspect.step}")
    if phase in (Phase.HOLDING, Phase.WAITING) and (ranks := _stranded(parts, now_s)):
        cause = f"{name_ranks(ranks)}, whose log has an op that only a lost folder could confirm"
        remedy = f"`mesh evict {' '.join(map(str, ranks))}`, and then start it on an empty folder"
        return Wait(ranks, f"{cause}. It must be evicted: {remedy}", True)
    if phase is Phase.HOLDING:
        return on(*_hold(parts, now_s))
    if is_at_rest and parts.auditor.base.step < parts.replica.step:
        live = [rank for rank in rounds.assignment.partners if contacts.takes_part(rank, now_s)]
        disputing = [] if parts.auditor.settled else list(rounds.assignment.partners)
        if ranks := sorted(parts.auditor.sources) or live or disputing:
            return on(ranks, f"a digest of step {parts.replica.step} to compare", "Start it again")
    if phase is Phase.FINISHED and (spares := _spares_behind(parts, now_s)):
        return on(spares, "a spare to copy the last state")
    if not is_at_rest and rounds.missing:
        if rounds.missing == rounds.needs_voucher:
            return on(rounds.missing, "a peer whose folder has all its promises", "Start it again")
        if rounds.timer.since_s is not None:
            return on(list(rounds.missing), f"the gradients of step {parts.replica.step}")
    elif phase is Phase.RUNNING and (slow := rounds.feeder.waits_for()):
        return on(slow, "a newcomer to take in the steps that it has been sent")
    return Wait([])


def _spares_behind(parts: Parts, now_s: float) -> list[int]:
    return [
        rank
        for rank, heartbeat in parts.contacts.everyone_live(now_s).items()
        if rank in parts.storage.members and heartbeat.standing.is_spare and heartbeat.hears
        if heartbeat.progress.step < parts.replica.step and not heartbeat.progress.is_stuck
    ]


def _stranded(parts: Parts, now_s: float) -> list[int]:
    """Peers that know more than we may take from them, while every proposal that we promised is orphaned."""
    live, hard_state = parts.contacts.everyone_live(now_s), parts.storage.hard_state
    present = {hard_state.identity, *(heartbeat.identity for heartbeat in live.values())}
    if len(hard_state.promises) < 2 or any(promise.identity in present for promise in hard_state.promises):
        return []
    ahead = [rank for rank, heartbeat in live.items() if heartbeat.length > len(parts.log)]
    return [rank for rank in ahead if not parts.contacts.is_admitted(rank)]


def _hold(parts: Parts, now_s: float) -> tuple[list[int], str, str]:
    storage, contacts, own = parts.storage, parts.contacts, parts.settings.rank
    others = [rank for rank in storage.members if rank != own]
    absent = [rank for rank in others if not contacts.live(rank, now_s)]
    if own not in storage.members:
        return absent or others, "every member to admit it", "Start it again"
    origins = sorted({promise.origin for promise in storage.hard_state.promises} - {own})
    if not origins:
        return absent or others, "every member's promise of its op", ""
    # If the origin has lost its folder, only an op that needs every member can void its proposal.
    what = f"the outcome of an op that {name_ranks(origins)} proposed, and may have committed"
    return sorted({*origins, *absent}), what, "Start it again"
