"""Carry out clients' requests. Each command is one class, whose fields are its arguments."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, ClassVar

import numpy as np

from mesh import wire
from mesh.core import Lockstep
from mesh.errors import BadValue, Refused
from mesh.limits import MAX_PEERS, MAX_STEP, Endpoint, Rank, Shards, Step
from mesh.log import Entry
from mesh.ops import UNKNOWN_OP_RESULT, Op
from mesh.peers.fingerprint import FOUNDERS_KEY, first_difference
from mesh.peers.net.addresses import is_dialable
from mesh.peers.net.descriptors import require_descriptors
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.keys import Role
from mesh.peers.store import initial
from mesh.program import Stepwise
from mesh.schema import Range, plain, suggest
from mesh.views.data.inputs import fit_shape
from mesh.views.spec.card import earliest

if TYPE_CHECKING:
    from mesh.views.spec.workload import Serving, Workload

Word = Annotated[int, Range(0, 2**32 - 1)]
Result = dict[str, Any] | None
# What msgpack's 32-bit lengths leave for a file.
_MAX_FILE_BYTES = 2**32 - 2**20
_INITIAL_STATE_BYTES = 32 << 20


class Needs(Enum):
    #: Either thread may run it, even in the middle of a step.
    NOTHING = auto()
    #: It runs between two steps.
    STATE = auto()
    #: It runs between two steps, and may take long.
    TIME = auto()


@dataclass(frozen=True)
class RequestContext:
    """What a command acts on."""

    core: Lockstep
    program: "Workload"
    handshake: Handshake
    request: str
    now_s: float

    @property
    def founders(self) -> int:
        """How many ranks the group began with."""
        return int(self.handshake.fingerprint[FOUNDERS_KEY])

    @property
    def serving(self) -> "Serving":
        if (serving := self.program.serving) is None:
            raise Refused("this peer's program cannot describe, evaluate, export or run its model")
        return serving

    def require_intact(self) -> None:
        if not self.core.is_intact:
            raise Refused(
                "this peer's script is held up inside a step; `mesh export DIR` reads its newest checkpoint"
            )


@dataclass(frozen=True)
class Command:
    role: ClassVar[Role] = Role.OPERATOR
    needs_run: ClassVar[bool] = True
    needs: ClassVar[Needs] = Needs.NOTHING

    def run(self, context: RequestContext) -> Result:
        """Return the result, or None if the core will reply."""
        raise NotImplementedError


@dataclass(frozen=True)
class Reading(Command):
    needs = Needs.TIME
    #: If given, the state must have this digest.
    digest: str = ""

    def read(self, context: RequestContext, activity: str, function: Callable[[], dict[str, Any]]) -> Result:
        context.require_intact()
        if self.digest and context.core.take_digest().hex() != self.digest:
            training = context.core.status(context.now_s).training
            step = training.step if training else 0
            raise Refused(f"this peer's state, of step {step}, is not the one with that digest")
        return context.core.call(activity, function)


@dataclass(frozen=True)
class Status(Command):
    """The control server answers this one itself, since it must work while the peer starts or computes."""

    role = Role.MONITOR
    digest: bool = True
    losses: bool = False


@dataclass(frozen=True)
class Init(Command):
    needs_run = False
    steps: Step | None = None
    shards: Shards | None = None
    paused: bool = False
    first_step: Step = 0

    def run(self, context: RequestContext) -> Result:
        steps = context.program.default_steps if self.steps is None else self.steps
        status = context.core.status(context.now_s)
        peers = context.founders if status.ranks == context.founders else len(status.members)
        shards = self.shards or context.program.default_shards or peers
        end = None if steps is None else self.first_step + steps
        if (end or 0) > MAX_STEP:
            raise BadValue(f"a run must end by step {MAX_STEP}")
        entry = Entry(
            Op.INIT, self.first_step, request=context.request, shards=shards, end=end, paused=self.paused
        )
        context.core.submit(entry, context.now_s)
        return None


@dataclass(frozen=True)
class SetLr(Command):
    rate_bits: Word
    at_step: Step | None = None

    def run(self, context: RequestContext) -> Result:
        if isinstance(context.program, Stepwise) and not context.program.initial_rate:
            raise Refused(
                "the first optimiser starts with no rate, so a new one cannot be taken as a multiple of it"
            )
        entry = Entry(Op.SET_LR, self.at_step or 0, request=context.request, rate_bits=self.rate_bits)
        context.core.submit(entry, context.now_s, pinned=self.at_step is not None)
        return None


@dataclass(frozen=True)
class RawOp(Command):
    needs_run = False
    code: Word
    argument: Word = 0

    def run(self, context: RequestContext) -> Result:
        if self.code == Op.INIT:
            return Init().run(context)
        if self.code == Op.SET_LR:
            return SetLr(self.argument).run(context)
        if self.code != Op.TASK:
            return {"value": UNKNOWN_OP_RESULT}
        context.core.require_run(context.now_s)
        context.core.task(context.request)
        return None


@dataclass(frozen=True)
class Evict(Command):
    ranks: Annotated[tuple[Rank, ...], Range(1, MAX_PEERS)]

    def run(self, context: RequestContext) -> Result:
        context.core.submit(Entry(Op.ROSTER, request=context.request), context.now_s, evict=self.ranks)
        return None


@dataclass(frozen=True)
class Members(Command):
    """What a peer that wants to join asks first."""

    role = Role.PEER
    protocol: int

    def run(self, context: RequestContext) -> Result:
        if self.protocol != wire.PROTOCOL_VERSION:
            raise Refused(f"protocol version differs: got {self.protocol}, expected {wire.PROTOCOL_VERSION}")
        status, directory = context.core.status(context.now_s), context.handshake.directory
        endpoints = [directory.endpoint(rank) * (rank in status.members) for rank in range(status.ranks)]
        return {
            "rank": directory.rank,
            "peers": context.founders,
            "group": status.group,
            "endpoints": endpoints,
        }


@dataclass(frozen=True)
class Join(Command):
    """Set a rank aside. A newcomer at a member's address has lost that member's folder, and gets its rank."""

    role = Role.PEER
    address: Endpoint
    facts: dict[str, str]

    def run(self, context: RequestContext) -> Result:
        directory, members = context.handshake.directory, context.core.status(context.now_s).members
        ours = {key: value for key, value in context.handshake.fingerprint.items() if key != FOUNDERS_KEY}
        if difference := first_difference(self.facts, ours):
            raise Refused(difference)
        if not is_dialable(self.address) or self.address == directory.address:
            raise Refused(f"the others cannot reach a newcomer at {self.address}")
        if holder := [rank for rank in members if directory.endpoint(rank) == self.address]:
            return {"rank": holder[0]}
        require_descriptors(len(members) + 1)
        context.core.submit(Entry(Op.ROSTER, request=context.request, joiner=0), context.now_s)
        return None


class Leave(Command):
    def run(self, context: RequestContext) -> Result:
        context.core.leave(context.request, context.now_s)
        return None


class Pause(Command):
    def run(self, context: RequestContext) -> Result:
        context.core.pause(context.request)
        return None


@dataclass(frozen=True)
class Resume(Command):
    until: Step | None = None

    def run(self, context: RequestContext) -> Result:
        context.core.resume(context.request, self.until)
        return None


class Stop(Command):
    needs_run = False

    def run(self, context: RequestContext) -> Result:
        context.core.stop(context.request, context.now_s)
        return None


class Dump(Command):
    role, needs_run, needs = Role.MONITOR, False, Needs.STATE

    def run(self, context: RequestContext) -> Result:
        page = context.program.page.data
        return {"page": bytes(page) if context.core.status(context.now_s).training else bytes(len(page))}


@dataclass(frozen=True)
class Describe(Command):
    role, needs_run = Role.MONITOR, False
    #: Without it, a client of the first release can read the card of any job that that release ran.
    whole: bool = False

    def run(self, context: RequestContext) -> Result:
        card: dict[str, Any] = plain(context.serving.card if self.whole else earliest(context.serving.card))
        return card


class Evaluate(Reading):
    def run(self, context: RequestContext) -> Result:
        return self.read(context, "evaluating", context.serving.evaluate)


class Statistics(Reading):
    role = Role.MONITOR

    def run(self, context: RequestContext) -> Result:
        return self.read(context, "taking statistics", context.serving.statistics)


@dataclass(frozen=True)
class Export(Reading):
    #: The name of kept weights; by default, the present ones.
    weights: str = ""

    def run(self, context: RequestContext) -> Result:
        def files() -> dict[str, Any]:
            from mesh.views.spec.saved import model_files
            from mesh.views.spec.workload import Keeping

            serving = context.serving
            kept = list(serving.kept) if isinstance(serving, Keeping) else []
            if self.weights and self.weights not in kept:
                raise Refused(
                    f"no weights are kept as {self.weights[:64]!r}; "
                    f"{suggest(self.weights, ['weights', *kept])}"
                )
            weights = (
                serving.kept_weights(self.weights)
                if self.weights and isinstance(serving, Keeping)
                else serving.weights()
            )
            if (size := sum(array.nbytes for array in weights.values())) > _MAX_FILE_BYTES:
                raise Refused(f"the weights have {size:,} bytes, and an export carries {_MAX_FILE_BYTES:,}")
            return model_files(serving.card, weights) | {
                "view.bin": bytes(context.program.page.data),
                "kept": kept,
            }

        return self.read(context, "exporting", files)


@dataclass(frozen=True)
class InitialState(Command):
    """The control server answers this one itself, since peers ask each other while they load."""

    #: None for the digest alone.
    offset: Annotated[int, Range(0, 1 << 50)] | None = None

    def read(self, folder: Path) -> dict[str, Any]:
        if (path := initial.find([folder])) is None or self.offset is None:
            return {"digest": initial.digest_in(path) if path else "", "data": b""}
        with path.open("rb") as file:
            file.seek(self.offset)
            return {"data": file.read(_INITIAL_STATE_BYTES)}


@dataclass(frozen=True)
class Predict(Command):
    needs = Needs.TIME
    rows: Annotated[int, Range(1, 1 << 16)]
    inputs: bytes

    def run(self, context: RequestContext) -> Result:
        context.require_intact()
        features = context.serving.card.features
        shape = features.shape
        if len(self.inputs) != self.rows * math.prod(shape) * 4:
            raise BadValue(
                f"an example has {len(self.inputs) / 4 / self.rows:g} values; the model takes {shape}"
            )
        inputs = np.frombuffer(self.inputs, np.float32).reshape(self.rows, -1)
        if not np.isfinite(inputs).all():
            raise BadValue("an input is not finite")
        fitted = fit_shape(inputs, features, "the request")
        outputs = context.core.call("predicting", lambda: context.serving.predict(fitted))
        return {"outputs": features.in_target_units(outputs).tobytes()}


COMMANDS: dict[str, type[Command]] = {
    "status": Status,
    "init": Init,
    "set_lr": SetLr,
    "op": RawOp,
    "evict": Evict,
    "members": Members,
    "join": Join,
    "leave": Leave,
    "pause": Pause,
    "resume": Resume,
    "stop": Stop,
    "dump": Dump,
    "describe": Describe,
    "evaluate": Evaluate,
    "statistics": Statistics,
    "export": Export,
    "predict": Predict,
    "initial_state": InitialState,
}
