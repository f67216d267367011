"""Choose the fused loop that a program and a link allow."""

from mesh.core import FusedSteps, Settings
from mesh.peers.fused.shared_memory import SharedMemorySteps
from mesh.peers.fused.sockets import SocketSteps, libzmq_addresses
from mesh.peers.net.handshake import Handshake
from mesh.peers.net.link import Link
from mesh.peers.net.transport import Transport
from mesh.views.spec.workload import Workload


def open_fused_steps(
    settings: Settings, program: Workload, link: Link, handshake: Handshake, transport: Transport
) -> FusedSteps | None:
    if program.fused_loop is None or settings.recheck:
        return None
    if handshake.shared:
        return SharedMemorySteps(settings.rank, handshake.shared, program, program.fused_loop)
    if settings.peers > 1 and libzmq_addresses() and program.fused_loop.native_step():
        return SocketSteps(settings.rank, link, handshake, transport.held, program.width, program.fused_loop)
    return None
