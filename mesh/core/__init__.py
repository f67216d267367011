"""One peer's whole protocol, as a state machine. The names below are all that other layers may use of it.

Imports: mesh.exchange.
"""

from mesh.control.context import Settings
from mesh.control.outbox import Port
from mesh.control.storage import HardState, Store, new_identity
from mesh.core.lockstep import Lockstep, Output
from mesh.core.losses import Losses
from mesh.core.status import Status, Training
from mesh.exchange.fused import FusedSteps, Record
from mesh.state.audit import Era
from mesh.state.replica import Replica
from mesh.state.restore import choose_start

__all__ = [
    "Era",
    "FusedSteps",
    "HardState",
    "Lockstep",
    "Losses",
    "Output",
    "Port",
    "Record",
    "Replica",
    "Settings",
    "Status",
    "Store",
    "Training",
    "choose_start",
    "new_identity",
]
