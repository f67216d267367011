"""A picture of one peer at one moment, which any thread may read."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from mesh.core.parts import Parts
from mesh.core.waits import Wait, present_wait
from mesh.exchange.meter import StepTime
from mesh.limits import NEVER
from mesh.messages import Linking, Phase
from mesh.snapshot import StepRange
from mesh.tree import Span


@dataclass(frozen=True, kw_only=True)
class Training:
    """Its step, losses and digest are those of one state."""

    #: The control log's tag just after the run's OP_INIT.
    run_tag: int
    shards: int
    step: int
    end: int | None
    rate: float
    #: Those of the latest steps.
    losses: Sequence[float]
    #: Empty unless it has been taken.
    digest: bytes
    state_bytes: int
    #: The page's timeout flags.
    err: int
    pending: int
    round: int
    wait: Wait
    waiting_s: float
    covering: Sequence[int]
    #: The shards of each member that takes part.
    spans: Mapping[int, Span]
    step_time: StepTime
    base_step: int
    base_digest: bytes
    #: The base's step, unless no second peer has confirmed it.
    agreed_step: int | None
    unaudited: StepRange | None
    #: The outcome of the latest mismatch, in words.
    repair: str


@dataclass(frozen=True, kw_only=True)
class Status:
    taken_s: float
    phase: Phase
    #: Whether the peer has been told to exit, or is no member any more.
    has_stopped: bool
    #: Whether it has finished or halted, no audit can still undo that, and no partner needs it.
    is_over: bool
    members: Sequence[int]
    #: How many ranks have been given out.
    ranks: int
    #: The members that stay out of the rounds.
    spares: Sequence[int]
    is_admitted: bool
    #: Of the ranks that have joined or moved.
    endpoints: Mapping[int, str]
    #: Of the connection between devices, if the peer has a carrier.
    linking: Linking | None
    #: The control log's; 0 without one.
    group: int
    #: These three count since the process started.
    steps_by_path: Mapping[str, int]
    timeouts: int
    inits: int
    #: The long call that the peer is inside, in words that follow "is", with its time so far.
    activity: str
    is_stuck: bool
    troubles: Sequence[str]
    #: Numbers the latest run; 0 before any.
    run: int
    #: The latest run's length, if it has an end.
    run_steps: int | None
    #: None until the run's state is in place.
    training: Training | None

    @property
    def steps(self) -> int:
        return sum(self.steps_by_path.values())


def describe(parts: Parts, phase: Phase, is_at_rest: bool, inits: int, losses: int, now_s: float) -> Status:
    contacts, activity, log, carried = parts.contacts, parts.activity, parts.log, parts.rounds.carried
    is_ready = parts.replica.run and phase is not Phase.STARTING
    training = (
        _training(parts, present_wait(parts, phase, is_at_rest, now_s), losses, now_s) if is_ready else None
    )
    doing = activity.name and f"{activity.name}, for {activity.elapsed_s:.0f} s"
    troubles = [
        *filter(None, (parts.replica.fault, parts.storage.trouble, carried.trouble if carried else "")),
        *contacts.objections(now_s),
        *([f"this peer is stuck {doing}"] if activity.is_stuck else ()),
        *([f"this peer waits for {training.wait.cause}"] if training and training.wait.is_trouble else ()),
    ]
    return Status(
        taken_s=now_s,
        phase=phase,
        has_stopped=parts.run_control.stopped or parts.heartbeats.evicted,
        is_over=phase in (Phase.FINISHED, Phase.HALTED) and _is_over(parts, phase, now_s),
        members=tuple(parts.storage.members),
        ranks=len(log.roster) or parts.settings.peers,
        spares=list(filter(contacts.is_spare, parts.storage.members)),
        is_admitted=contacts.is_admitted(parts.settings.rank),
        endpoints=parts.heartbeats.book.endpoints,
        linking=carried.linking if carried else None,
        group=log.group,
        steps_by_path={path.value: steps for path, steps in parts.rounds.steps.items()},
        timeouts=parts.rounds.timer.timeouts,
        inits=inits,
        activity=doing,
        is_stuck=activity.is_stuck,
        troubles=troubles,
        run=log.run,
        run_steps=(parts.replica.program.length if log.steps is None else log.steps) if log.run else None,
        training=training,
    )


def _is_over(parts: Parts, phase: Phase, now_s: float) -> bool:
    auditor, heard = parts.auditor, parts.contacts.everyone_live(now_s)
    live = [heard[rank] for rank in parts.storage.members if rank in heard]
    others = [heartbeat.progress for heartbeat in live if not heartbeat.progress.is_stuck]
    if phase is Phase.HALTED:
        # If another peer gets past this step, our halt was a fault of our own, which a replay lifts.
        return all(
            b.progress.phase is Phase.HALTED or b.progress.is_stuck or b.standing.is_spare for b in live
        )
    is_sound = not auditor.sources and (auditor.settled or not parts.rounds.assignment.partners)
    return is_sound and all(other.base_step >= parts.replica.step for other in others)


def _training(parts: Parts, wait: Wait, losses: int, now_s: float) -> Training:
    replica, page, base = parts.replica, parts.replica.page, parts.auditor.base
    since_s = parts.rounds.timer.since_s
    return Training(
        run_tag=parts.log.tags[replica.run],
        shards=replica.shards,
        step=replica.step,
        end=None if replica.end == NEVER else replica.end,
        rate=page.lr,
        losses=replica.losses(losses),
        digest=replica.current.known_digest if replica.current else b"",
        state_bytes=replica.state_bytes,
        err=page.err,
        pending=page.pending,
        round=page.round,
        wait=wait,
        waiting_s=max(0.0, now_s - since_s) if since_s is not None and wait.ranks else 0.0,
        covering=sorted(parts.rounds.lost),
        spans=parts.rounds.assignment.spans,
        step_time=parts.rounds.meter.step_time,
        base_step=base.step,
        base_digest=base.known_digest,
        agreed_step=None if base.unaudited and base.unaudited.end >= base.step else base.step,
        unaudited=parts.auditor.unaudited,
        repair=parts.auditor.verdict,
    )
