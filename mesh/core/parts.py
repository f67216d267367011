"""Put the state machine's parts together."""

import random

from mesh.carrier import Carrier
from mesh.control.agreement import Agreement
from mesh.control.contacts import Contacts
from mesh.control.context import Context
from mesh.control.heartbeats import Heartbeats
from mesh.core.run_control import RunControl
from mesh.exchange.fused import FusedSteps
from mesh.exchange.rounds import Rounds
from mesh.exchange.totals import Follower
from mesh.log import ControlLog
from mesh.program import Program
from mesh.state.activity import Activity
from mesh.state.audit import Auditor
from mesh.state.checkpointer import Checkpointer
from mesh.state.replica import Replica
from mesh.state.transfer import Transfer


class Parts:
    """Each knows only those before it."""

    def __init__(
        self,
        context: Context,
        program: Program,
        activity: Activity,
        fused: FusedSteps | None,
        carrier: Carrier | None,
        rng: random.Random,
        now_s: float,
    ) -> None:
        self.settings, self.storage, self.outbox = context
        self.log, self.activity = context.storage.log, activity
        self.contacts = contacts = Contacts(context)
        self.agreement = Agreement(context, contacts)
        self.heartbeats = Heartbeats(context, contacts, self.agreement, rng)
        # The replica's own copy of the log gets new entries only between two calls of the program.
        self.replica = replica = Replica(program, ControlLog(self.log.entries), activity, self.storage.store)
        self.auditor = auditor = Auditor(context, contacts, replica)
        self.checkpointer = Checkpointer(context, replica, auditor, now_s)
        self.transfer = Transfer(context, contacts, replica, auditor)
        self.rounds = Rounds(context, contacts, replica, auditor, fused, carrier, rng)
        self.follower = Follower(context, contacts, replica, auditor)
        self.run_control = RunControl(context, contacts, replica, self.rounds)
